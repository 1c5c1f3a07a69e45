// A kernel that may follow a hop does not overlap it, since a hop is more than a kernel. What
// arrives is clamped, so that no fault of a peer can reach beyond a buffer.
#include <cuda_pipeline_primitives.h>

#include <algorithm>

#include "cuda/exchange/kernels.h"
#include "cuda/launch.cuh"
#include "cuda/moe/record.cuh"
#include "cuda/rows/combine.cuh"

namespace waybill::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;

__device__ SlabHeader& HeaderOf(std::byte* slab) { return *reinterpret_cast<SlabHeader*>(slab); }

// The slab's count, or 0 if it is not of this round.
__device__ int CheckedCount(const Round& round, const SlabHeader header, int slots) {
  const bool sound = header.step == round.counts->step && header.visit == round.visit &&
                     header.count >= 0 && header.count <= slots;
  if (!sound) *round.out_of_step = 1;
  return sound ? header.count : 0;
}

__device__ bool Holds(const Round& round, const Inbox& inbox, int index) {
  if (inbox.stage == kOwnRecords) return inbox.first_row + index < round.counts->rows;
  const Runs& runs = inbox.records.runs;
  const int slot = index % runs.slots;
  return slot <
         CheckedCount(round, HeaderOf(runs.At(index - slot) - sizeof(SlabHeader)), runs.slots);
}

// One lane's choice of a record.
struct Leaf {
  bool here;  // The record was sent to this rank for it.
  int expert;
  ExpertHome home;

  __device__ int Subtree(const Round& round, int stage) const {
    if (stage == kOwnRecords) return 0;
    return stage + 1 < round.stages ? home.node_subtree : home.rank_subtree;
  }
  __device__ int Member(const Round& round, int stage) const {
    if (round.stages == 1) return home.rank;
    return stage == 0 ? home.rank / round.ranks_per_node : home.rank % round.ranks_per_node;
  }
};

// The lanes that take part and have this one's key.
__device__ unsigned Peers(bool takes_part, int key) {
  return __match_any_sync(kAllLanes, takes_part ? key : ~Lane());
}

__device__ bool Leads(unsigned peers) { return __ffs(peers) - 1 == Lane(); }

// By a whole warp. The record is read before its slot is known to be filled, to save a round trip.
__device__ Leaf ReadLeaf(const Round& round, const Inbox& inbox, int index) {
  const Record record(inbox.records, index);
  const int top_k = inbox.records.top_k;
  const int expert = min(record.experts()[min(Lane(), top_k - 1)], round.experts - 1);
  const ExpertHome home =
      round.homes[min(record.source(), round.ranks - 1) * round.experts + expert];
  bool here = Holds(round, inbox, index) && Lane() < top_k;
  if (inbox.stage + 1 == round.stages) {
    here = here && home.rank == round.rank;
  } else if (inbox.stage != kOwnRecords) {
    here = here && home.rank / round.ranks_per_node == round.rank / round.ranks_per_node;
  }
  return {Leads(Peers(here, expert)) && here, expert, home};
}

__global__ void OpenKernel(const __grid_constant__ Round round,
                           const __grid_constant__ std::array<Slabs, 4> outgoing,
                           const std::span<int> counts) {
  AwaitPrevious();
  const Slabs& slabs = outgoing[WarpIndex()];
  for (int member = Lane(); member < slabs.members; member += kWarp) {
    HeaderOf(slabs.Of(member)) = {round.counts->step, round.visit};
  }
  for (size_t i = threadIdx.x; i < counts.size(); i += kThreads) counts.data()[i] = 0;
}

// A block for each record. A slot is taken by counting in the slab's header.
__global__ void ForwardKernel(const __grid_constant__ Round round,
                              const __grid_constant__ Inbox inbox,
                              const __grid_constant__ Slabs outgoing, int slots, int replies,
                              int* places) {
  __shared__ uint4* copies[kMaxTopK];
  AwaitPrevious();
  const int top_k = inbox.records.top_k;
  const int bytes = inbox.records.layout.bytes;
  if (WarpIndex() == 0) {
    const Leaf leaf = ReadLeaf(round, inbox, blockIdx.x);
    const int member = leaf.Member(round, inbox.stage + 1);
    const int subtree = leaf.Subtree(round, inbox.stage + 1);
    const unsigned same_member = Peers(leaf.here, member);
    const bool sends = Leads(same_member) && leaf.here;
    int slot = sends ? atomicAdd(&HeaderOf(outgoing.Of(member)).count, 1) : 0;
    const bool answered = Leads(Peers(leaf.here, subtree)) && leaf.here;
    int reply = 0;
    for (int i = 0; i < top_k; ++i) {
      const int other = __shfl_sync(kAllLanes, answered ? subtree : round.experts, i);
      reply += (same_member >> i & 1) != 0 && other < subtree ? 1 : 0;
    }
    slot = __shfl_sync(kAllLanes, slot, __ffs(same_member) - 1);
    if (Lane() < top_k) {
      places[blockIdx.x * top_k + Lane()] =
          answered ? (member * slots + slot) * replies + reply : kNoPlace;
      std::byte* copy = outgoing.Of(member) + sizeof(SlabHeader) + Product(slot, bytes);
      copies[Lane()] = sends ? reinterpret_cast<uint4*>(copy) : nullptr;
    }
  }
  const uint4* chunks = Record(inbox.records, blockIdx.x).chunks();
  uint4 chunk = threadIdx.x < bytes / 16 ? chunks[threadIdx.x] : uint4{};
  __syncthreads();
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) {
    if (i >= blockDim.x) chunk = chunks[i];
    for (int choice = 0; choice < top_k; ++choice) {
      if (copies[choice] != nullptr) copies[choice][i] = chunk;
    }
  }
}

// A warp for each record.
__global__ void CountKernel(const __grid_constant__ Round round,
                            const __grid_constant__ Inbox inbox,
                            const __grid_constant__ ExpertRows rows) {
  AwaitPrevious();
  const int index = blockIdx.x * kWarps + WarpIndex();
  if (index >= inbox.size) return;
  const Leaf leaf = ReadLeaf(round, inbox, index);
  if (Lane() >= inbox.records.top_k) return;
  rows.places[index * inbox.records.top_k + Lane()] =
      leaf.here ? leaf.home.slot << kRowBits | atomicAdd(rows.counts + leaf.home.slot, 1)
                : kNoPlace;
}

// The grid is records by runs of columns. A thread's chunks of the rows wait in shared memory,
// where the plan can index them. The shorter the plan, the more columns go at once.
__global__ __launch_bounds__(kThreads) void PreSumKernel(const __grid_constant__ PreSumArguments a,
                                                         int held_each) {
  extern __shared__ uint4 held[];
  __shared__ SumPlan plan;
  __shared__ const uint4* rows[kMaxTopK];
  __shared__ uint8_t leaf_of[kMaxTopK];
  AwaitPrevious();
  const int index = blockIdx.x;
  const int top_k = a.inbox.records.top_k;
  if (WarpIndex() == 0) {
    const int place = Lane() < top_k ? a.places[index * top_k + Lane()] : kNoPlace;
    const Leaf leaf = ReadLeaf(a.round, a.inbox, index);
    PlanSums(place != kNoPlace, leaf.expert, leaf.Subtree(a.round, a.inbox.stage), top_k,
             a.round.experts, plan);
    const unsigned present = __ballot_sync(kAllLanes, place != kNoPlace);
    if (place != kNoPlace) {
      leaf_of[Lane()] = __popc(present & ((1u << Lane()) - 1));
      rows[leaf_of[Lane()]] = reinterpret_cast<const uint4*>(a.rows.At(place));
    }
  } else if (index == 0) {
    for (int member = threadIdx.x - kWarp; member < a.arrived.members; member += kThreads - kWarp) {
      CheckedCount(a.round, HeaderOf(a.arrived.Of(member)), 0);
    }
  }
  __syncthreads();
  const int leaves = plan.additions + plan.sums;
  if (leaves == 0) return;
  const int slots = a.inbox.records.runs.slots;
  auto* out = reinterpret_cast<uint4*>(a.out.Of(index / slots) + sizeof(SlabHeader) +
                                       Product(index % slots, a.out_slot_bytes));
  const int chunks = a.row_bytes / 16;
  const int end = min(chunks, (blockIdx.y + 1) * CeilDiv(chunks, gridDim.y));
  const int at_once = held_each / leaves;
  for (int first = blockIdx.y * CeilDiv(chunks, gridDim.y) + threadIdx.x; first < end;
       first += at_once * kThreads) {
    const int turns = min(at_once, CeilDiv(end - first, kThreads));
    const auto own = [&](int turn, int leaf) -> uint4& {
      return held[(turn * leaves + leaf) * kThreads + threadIdx.x];
    };
    for (int turn = 0; turn < turns; ++turn) {
      for (int leaf = 0; leaf < leaves; ++leaf) {
        __pipeline_memcpy_async(&own(turn, leaf), rows[leaf] + first + turn * kThreads, 16);
      }
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    for (int turn = 0; turn < turns; ++turn) {
      for (int i = 0; i < plan.additions; ++i) {
        uint4& into = own(turn, leaf_of[plan.into[i]]);
        into = AddBf16(into, own(turn, leaf_of[plan.from[i]]));
      }
      for (int sum = 0; sum < plan.sums; ++sum) {
        out[sum * chunks + first + turn * kThreads] = own(turn, leaf_of[plan.results[sum]]);
      }
    }
  }
}

}  // namespace

void OpenRound(const Round& round, const std::array<Slabs, 4>& outgoing, std::span<int> counts,
               cudaStream_t stream) {
  Launch(OpenKernel, {dim3(1), dim3(kThreads)}, stream, round, outgoing, counts);
}

void Forward(const Round& round, const Inbox& inbox, const Slabs& outgoing, int slots, int replies,
             int* places, cudaStream_t stream) {
  const int threads = std::min(RoundUp(inbox.records.layout.bytes / 16, kWarp), 512);
  Launch(ForwardKernel,
         {.grid = dim3(inbox.size), .block = dim3(threads), .overlaps = inbox.stage == kOwnRecords},
         stream, round, inbox, outgoing, slots, replies, places);
}

void CountArrivals(const Round& round, const Inbox& inbox, const ExpertRows& rows,
                   cudaStream_t stream) {
  Launch(CountKernel,
         {.grid = dim3(CeilDiv(inbox.size, kWarps)), .block = dim3(kThreads), .overlaps = false},
         stream, round, inbox, rows);
}

void PreSum(const PreSumArguments& arguments, cudaStream_t stream) {
  constexpr int kEnoughBlocks = 1024;
  const int held_each = std::max(arguments.inbox.records.top_k, 12);
  const int parts = std::clamp(kEnoughBlocks / arguments.inbox.size, 1,
                               CeilDiv(arguments.row_bytes / 16, kThreads));
  Launch(PreSumKernel,
         {.grid = dim3(arguments.inbox.size, parts),
          .block = dim3(kThreads),
          .shared_bytes = Product(held_each, kThreads, sizeof(uint4)),
          .overlaps = arguments.arrived.members == 0},
         stream, arguments, held_each);
}

}  // namespace waybill::cuda
