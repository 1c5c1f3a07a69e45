#include "engine/ranks/balancer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/hash.h"

namespace waybill {

// An eighth of a batch keeps a group of rollouts together, and no step grows by much.
Balancer::Balancer(int ranks, int pages, int batch)
    : ranks_(ranks, {.keys = std::vector<uint64_t>(pages)}), bonus_(batch / 8.0) {}

std::vector<uint64_t> Balancer::PrefixKeys(std::span<const TokenId> prompt, std::string_view salt) {
  std::vector<uint64_t> keys;
  uint64_t key = std::hash<std::string_view>()(salt);
  for (size_t position = 0; position < prompt.size(); ++position) {
    key = DeriveKey(key, prompt[position]);
    if ((position + 1) % kPageTokens == 0) keys.push_back(key);
  }
  return keys;
}

double Balancer::CachedShare(const Rank& rank, std::span<const uint64_t> prefix_keys) {
  if (rank.keys.empty()) return 0;
  for (size_t pages = prefix_keys.size(); pages > 0; --pages) {
    const uint64_t key = prefix_keys[pages - 1];
    if (rank.keys[key % rank.keys.size()] == key) return 1.0 * pages / prefix_keys.size();
  }
  return 0;
}

int Balancer::Assign(std::span<const uint64_t> prefix_keys, int choices) {
  std::vector<std::pair<double, uint64_t>> costs;  // Equal ranks take turns.
  costs.reserve(ranks_.size());
  for (const Rank& rank : ranks_) {
    costs.emplace_back(rank.choices - bonus_ * CachedShare(rank, prefix_keys), rank.last_turn);
  }
  const int index = std::ranges::min_element(costs) - costs.begin();
  Rank& chosen = ranks_[index];
  chosen.choices += choices;
  chosen.last_turn = ++turns_;
  if (!chosen.keys.empty()) {
    for (const uint64_t key : prefix_keys) chosen.keys[key % chosen.keys.size()] = key;
  }
  return index;
}

}  // namespace waybill
