#include "parallel/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <span>

#include "base/errors.h"
#include "base/hash.h"

namespace waybill {
namespace {

constexpr int kMaxCapacity = 1 << 16;

void CheckTopology(const Topology& topology) {
  const auto [ranks, ranks_per_node, stages, capacity] = topology;
  if (ranks < 1 || ranks > kMaxRanks) {
    throw ConfigError(fmt::format("--data-parallel-size is {}; use 1 to {}", ranks, kMaxRanks));
  }
  if (ranks_per_node < 1 || ranks % ranks_per_node != 0) {
    throw ConfigError(
        fmt::format("--ranks-per-node is {}; use a divisor of --data-parallel-size, which is {}",
                    ranks_per_node, ranks));
  }
  if (capacity < 1 || capacity > kMaxCapacity) {
    throw ConfigError(
        fmt::format("--max-dispatch-tokens is {}; use 1 to {}", capacity, kMaxCapacity));
  }
}

void CheckHasExperts(const DecoderShape& model) {
  if (model.moe_layers > 0) return;
  throw ConfigError("--enable-expert-parallel is set, but the model has no experts; leave it out");
}

// Gives each of the ranks its part of the experts from `begin` to `end`.
void Divide(int begin, int end, std::span<std::vector<ExpertId>> ranks) {
  const int count = static_cast<int>(ranks.size());
  if (count > 1 && std::has_single_bit(ranks.size())) {
    Divide(begin, (begin + end) / 2, ranks.first(count / 2));
    Divide((begin + end) / 2, end, ranks.last(count / 2));
    return;
  }
  for (int rank = 0; rank < count; ++rank) {
    const int first = begin + (end - begin) * rank / count;
    const int next = begin + (end - begin) * (rank + 1) / count;
    for (int expert = first; expert < next; ++expert) ranks[rank].push_back(expert);
  }
}

// For each expert, its copies by rising rank.
std::vector<std::vector<ExpertHome>> FindCopies(const LayerPlacement& layer, int experts) {
  std::vector<std::vector<ExpertHome>> copies(experts);
  for (size_t rank = 0; rank < layer.size(); ++rank) {
    for (size_t slot = 0; slot < layer[rank].size(); ++slot) {
      copies[layer[rank][slot]].push_back(
          {.rank = static_cast<uint16_t>(rank), .slot = static_cast<uint16_t>(slot)});
    }
  }
  return copies;
}

// Sources take turns among equally near copies. The turn does not depend on the expert, so a
// subtree that is copied whole stays whole.
ExpertHome ChooseCopy(std::span<const ExpertHome> copies, int source, int ranks_per_node) {
  for (const int reach : {1, ranks_per_node}) {
    const auto near = std::ranges::equal_range(
        copies, source / reach, {}, [&](const ExpertHome& copy) { return copy.rank / reach; });
    if (!near.empty()) return near[source % std::ssize(near)];
  }
  return copies[source % copies.size()];
}

// An owner is a run of `ranks_per_owner` ranks: a rank or a node. Its cover is the largest subtrees
// that one source sends to it whole.
struct CoverFinder {
  std::span<ExpertHome> homes;
  int ranks_per_owner;
  ExpertId ExpertHome::* subtree;
  std::vector<int> sizes;  // By owner.

  void Visit(int begin, int end) {
    const std::span below = homes.subspan(begin, end - begin);
    const int owner = below.front().rank / ranks_per_owner;
    if (std::ranges::all_of(below,
                            [&](auto home) { return home.rank / ranks_per_owner == owner; })) {
      for (ExpertHome& home : below) home.*subtree = begin;
      ++sizes[owner];
    } else {
      Visit(begin, (begin + end) / 2);
      Visit((begin + end) / 2, end);
    }
  }
};

// Writes each expert's subtree, and returns the size of the largest cover. Each group of experts is
// a subtree with covers of its own, since no token has experts of two.
int MarkCovers(std::span<ExpertHome> homes, int group_experts, int ranks, int ranks_per_owner,
               ExpertId ExpertHome::* subtree) {
  int largest = 0;
  for (int first = 0; first < std::ssize(homes); first += group_experts) {
    CoverFinder finder = {homes, ranks_per_owner, subtree,
                          std::vector<int>(ranks / ranks_per_owner)};
    finder.Visit(first, first + group_experts);
    largest = std::max(largest, std::ranges::max(finder.sizes));
  }
  return largest;
}

}  // namespace

Placement DefaultPlacement(const DecoderShape& model, int ranks) {
  const int experts = model.group_experts();
  if (ranks > experts) {
    throw ConfigError(fmt::format(
        "--data-parallel-size is {}, but the model has only {} experts to spread; use fewer ranks, "
        "or replicate experts with --expert-placement",
        ranks, experts));
  }
  LayerPlacement layer(ranks);
  for (int first = 0; first < model.experts; first += experts)
    Divide(first, first + experts, layer);
  Placement placement(model.moe_layers + model.draft_layers, layer);
  return placement;
}

ExchangeShape MakeExchangeShape(const DecoderShape& model, const Placement& placement,
                                const Topology& topology, int rank) {
  CheckTopology(topology);
  const auto [ranks, ranks_per_node, stages, capacity] = topology;
  ExchangeShape exchange = {rank, ranks, stages, ranks_per_node, capacity};
  for (const LayerPlacement& layer : placement) {
    exchange.held_experts = std::max<int>(exchange.held_experts, layer[rank].size());
    const auto copies = FindCopies(layer, model.experts);
    for (int source = 0; source < ranks; ++source) {
      for (const auto& of_expert : copies) {
        exchange.homes.push_back(ChooseCopy(of_expert, source, ranks_per_node));
      }
      const std::span homes = std::span(exchange.homes).last(model.experts);
      const int rank_cover =
          MarkCovers(homes, model.group_experts(), ranks, 1, &ExpertHome::rank_subtree);
      const int node_cover = MarkCovers(homes, model.group_experts(), ranks, ranks_per_node,
                                        &ExpertHome::node_subtree);
      exchange.rank_replies = std::clamp(rank_cover, exchange.rank_replies, model.top_k);
      exchange.node_replies = std::clamp(node_cover, exchange.node_replies, model.top_k);
    }
  }
  return exchange;
}

ExchangeShape PlanExchange(const DecoderShape& model, const std::filesystem::path& placement_file,
                           const Topology& topology, int rank) {
  CheckHasExperts(model);
  CheckTopology(topology);
  const Placement placement = placement_file.empty()
                                  ? DefaultPlacement(model, topology.ranks)
                                  : ReadPlacement(placement_file, model, topology.ranks);
  return MakeExchangeShape(model, placement, topology, rank);
}

uint64_t HashExchange(const ExchangeShape& exchange) {
  uint64_t hash = 0;
  for (const int field :
       {exchange.ranks, exchange.stages, exchange.ranks_per_node, exchange.capacity}) {
    hash = DeriveKey(hash, field);
  }
  for (const ExpertHome& home : exchange.homes) {
    hash = DeriveKey(hash, std::bit_cast<uint64_t>(home));
  }
  return hash;
}

}  // namespace waybill
