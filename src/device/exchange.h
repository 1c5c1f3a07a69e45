// How rows travel to experts on other ranks, and their sums come back. The `parallel` module
// decides where experts live; a back end only follows these tables.
//
// A hop swaps one slab with each member of a team. One stage is a hop among all ranks. Two stages
// are a hop along the rail (the ranks with this one's index in their nodes), then one within the
// node. Replies retrace the hops, in the slots of their records, and are pre-summed before each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "quant/scheme.h"

namespace waybill {

// Where one source rank sends its rows for one expert. A subtree of the combine tree goes by its
// first expert, so pre-summed rows combine by the same plan as single experts' rows do.
struct alignas(8) ExpertHome {
  uint16_t rank = 0;
  uint16_t slot = 0;          // The index of its matrices on that rank.
  ExpertId rank_subtree = 0;  // The largest around it that this source sends whole to that rank.
  ExpertId node_subtree = 0;  // Likewise to that rank's node.
};

struct ExchangeShape {
  int rank = 0;
  int ranks = 1;  // When 1, nothing travels and the rest is unused.
  int stages = 1;
  int ranks_per_node = 1;  // Divides the ranks. Consecutive ranks share a node.
  int capacity = 0;        // The most rows that one rank sends in a round.
  int held_experts = 0;    // The most that this rank holds in any layer. It holds some in each.
  // Reply rows for each slot: the most subtrees of one rank, or node, that a token can touch.
  int rank_replies = 1;
  int node_replies = 1;
  // [layer][source rank][expert], for each MoE layer and then a draft layer with experts.
  std::vector<ExpertHome> homes;

  int TeamSize(int stage) const {
    if (stages == 1) return ranks;
    return stage == 0 ? ranks / ranks_per_node : ranks_per_node;
  }
  int TeamMember(int stage, int index) const {
    if (stages == 1) return index;
    const int in_node = rank % ranks_per_node;
    return stage == 0 ? index * ranks_per_node + in_node : rank - in_node + index;
  }
  int Replies(int stage) const { return stage + 1 < stages ? node_replies : rank_replies; }
};

// What a rank brings to a step. All ranks derive the same rounds and slab sizes from these.
struct RankLoad {
  int32_t rows = 0;
  int32_t proposals = 0;
  int32_t drafts = 0;
};

// A slab is this, then `count` records. Its reply is this, then Replies() rows of bf16 for each
// record, of which the first are those of the subtrees that the token touched, by rising id.
struct alignas(16) SlabHeader {
  uint32_t step = 0;   // Counts the executor's steps.
  uint32_t visit = 0;  // Counts the step's rounds, over all layers.
  int32_t count = 0;
};

// A record is one token: its quantized row, the row's scales, its gate weights and its experts,
// then the rank that it came from. These are byte offsets.
struct RecordLayout {
  int scales = 0, weights = 0, experts = 0, source = 0;
  int bytes = 0;

  constexpr RecordLayout() = default;
  constexpr RecordLayout(int hidden, int top_k, const Scheme& scheme) {
    const bool quantized = scheme.activation != Element::kBf16;
    const int scale_count = scheme.activation_span == Span::kRow ? 1 : GroupsOf(hidden);
    scales = GroupsOf(hidden) * kGroupSize * (quantized ? 1 : 2);
    weights = scales + (quantized ? 4 * scale_count : 0);
    experts = weights + 4 * top_k;
    source = experts + 2 * top_k;
    bytes = RoundUp(source + 2, 16);
  }
};

// One peer's part in a hop. What arrives may be shorter than `receive`.
struct Transfer {
  int peer = 0;
  std::span<const std::byte> send;
  std::span<std::byte> receive;
};

// Moves host memory between ranks.
class Transport {
 public:
  virtual ~Transport() = default;

  // Blocks until all is sent and received. Each peer makes the matching call, and none is this
  // rank. Throws Error if a peer is lost or Stop() was called.
  virtual void Hop(std::span<const Transfer> transfers) = 0;

  // May be called from any thread.
  virtual void Stop() = 0;
};

// How an executor reaches the other ranks: by a transport, which any back end can use outside its
// graphs, or else by its device's own network.
struct Link {
  Transport* transport = nullptr;  // Must outlive the executor.
  std::string address;             // From rank 0's Device::MakeLinkAddress().
};

}  // namespace waybill
