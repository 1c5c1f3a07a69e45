// The kernels of one round of the exchange. See device/exchange.h.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "cuda/moe/routing.h"

namespace waybill::cuda {

// A slab for each member of a team.
struct Slabs {
  std::byte* first = nullptr;
  size_t stride = 0;
  int members = 0;
  // What a rank sends to itself is written where it is received.
  int own = -1;
  std::byte* own_slab = nullptr;

  constexpr std::byte* Of(int member) const {
    return member == own ? own_slab : first + member * stride;
  }
};

// What all kernels of a round share.
struct Round {
  const StepCounts* counts;
  uint32_t visit;
  int rank, ranks, ranks_per_node, stages;
  int experts;
  const ExpertHome* homes;  // Of this layer.
  int* out_of_step;         // Set on meeting a header of another round.
};

constexpr int kOwnRecords = -1;

// The records that arrived in one stage, or this rank's own.
struct Inbox {
  int stage = kOwnRecords;
  Records records;
  int size = 0;       // Slots in all.
  int first_row = 0;  // Of own records, in the step.
};

// Writes the headers of all that the round will send, and clears the experts' counts.
void OpenRound(const Round& round, const std::array<Slabs, 4>& outgoing, std::span<int> counts,
               cudaStream_t stream);

// Copies each record to the next stage's slabs that need it. `places` gets [record][choice]: the
// row among that stage's replies, for one choice of each subtree, or else kNoPlace.
void Forward(const Round& round, const Inbox& inbox, const Slabs& outgoing, int slots, int replies,
             int* places, cudaStream_t stream);

// Counts the last stage's records by expert, for PlaceRows().
void CountArrivals(const Round& round, const Inbox& inbox, const ExpertRows& rows,
                   cudaStream_t stream);

struct PreSumArguments {
  Round round;
  Inbox inbox;
  const int* places;  // [record][choice], in `rows`.
  Runs rows;
  Slabs arrived;  // That hold the rows, if they came by a hop.
  int row_bytes;  // To be summed.
  // A slot's sums follow its slab's header. Own records have one slab, with a sum for each.
  Slabs out;
  int out_slot_bytes;
};

void PreSum(const PreSumArguments& arguments, cudaStream_t stream);

}  // namespace waybill::cuda
