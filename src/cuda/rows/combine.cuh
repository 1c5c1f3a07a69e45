// The additions of quant/combine_tree.h, planned by a warp in a few dozen instructions.
#pragma once

#include "cuda/warp.cuh"
#include "quant/combine_tree.h"

namespace waybill::cuda {

// In shared memory. Rows are numbered by choice, and added as in CombinePlan.
struct SumPlan {
  struct Leaf {
    int16_t choice, expert, subtree;
  };

  int additions;
  int sums;
  uint8_t into[kMaxTopK], from[kMaxTopK];
  uint8_t results[kMaxTopK];  // Where each subtree's sum ends up, by rising id.
  Leaf leaves[kMaxTopK];
};

// By a whole warp, whose lanes below `top_k` are the choices. Those that are `present` hold a row,
// and have distinct experts. A row that is a sum already goes by any expert of it.
__device__ inline void PlanSums(bool present, int expert, int subtree, int top_k, int experts,
                                SumPlan& plan) {
  const int key = present ? expert : experts;
  int place = 0;
  for (int i = 0; i < top_k; ++i) place += __shfl_sync(kAllLanes, key, i) < key ? 1 : 0;
  if (present) {
    plan.leaves[place] = {static_cast<int16_t>(Lane()), static_cast<int16_t>(expert),
                          static_cast<int16_t>(subtree)};
  }
  const int leaves = __popc(__ballot_sync(kAllLanes, present));
  __syncwarp();

  // Lane i now stands for the gap after the i-th lowest expert. Deeper gaps close first, each into
  // the leaf after the nearest shallower gap on its left.
  const SumPlan::Leaf* own = plan.leaves + Lane();
  const bool closes = Lane() + 1 < leaves && own[0].subtree == own[1].subtree;
  const int depth = closes ? PartingDepth(own[0].expert, own[1].expert, experts) : -1;
  int turn = 0;
  int start = 0;
  for (int gap = 0; gap + 1 < leaves; ++gap) {
    const int other = __shfl_sync(kAllLanes, depth, gap);
    turn += other > depth || (other == depth && gap < Lane()) ? 1 : 0;
    if (gap < Lane() && other < depth) start = gap + 1;
  }
  if (closes) {
    plan.into[turn] = plan.leaves[start].choice;
    plan.from[turn] = own[1].choice;
  }
  const unsigned closed = __ballot_sync(kAllLanes, closes);
  const unsigned firsts = ~(closed << 1) & ((1u << leaves) - 1);
  if ((firsts >> Lane() & 1) != 0) {
    plan.results[__popc(firsts & ((1u << Lane()) - 1))] = own[0].choice;
  }
  if (Lane() == 0) {
    plan.additions = __popc(closed);
    plan.sums = __popc(firsts);
  }
}

// T is a vector of words.
template <class T>
__device__ T AddBf16(T a, const T b) {
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(uint32_t); ++i) {
    auto& sum = reinterpret_cast<__nv_bfloat162*>(&a)[i];
    sum = __hadd2_rn(sum, reinterpret_cast<const __nv_bfloat162*>(&b)[i]);
  }
  return a;
}

}  // namespace waybill::cuda
