// One warp's choice of a token's experts, by the rules of Router.
#pragma once

#include "cuda/warp.cuh"
#include "device/blocks.h"

namespace waybill::cuda {

// Integers that rank as the floats do, above three that no number gets.
constexpr uint32_t kTakenKey = 0;
constexpr uint32_t kExcludedKey = 1;
constexpr uint32_t kNanKey = 2;

__device__ inline uint32_t RankKey(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0f);  // -0 ranks as +0.
  if (isnan(x)) return kNanKey;
  return bits >> 31 == 1 ? ~bits : bits | 0x80000000;
}

// Arrays in shared memory, with an element for each expert.
struct SelectionScratch {
  float* scores;  // The logits at first.
  uint32_t* keys;
  uint32_t* run_keys;
};

// Turns the logits into scores and keys.
__device__ inline void ApplyGate(const Router& router, int experts, const float* bias,
                                 const SelectionScratch& s) {
  float peak = -INFINITY;
  float mass = 0;
  if (router.gate == Gate::kSoftmax) {
#pragma unroll 1
    for (int e = Lane(); e < experts; e += kWarp) peak = fmaxf(peak, s.scores[e]);
#pragma unroll
    for (int mask = 1; mask < kWarp; mask *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, mask));
    }
#pragma unroll 1
    for (int e = Lane(); e < experts; e += kWarp) mass += expf(s.scores[e] - peak);
    mass = WarpSum(mass);
  }
#pragma unroll 1
  for (int e = Lane(); e < experts; e += kWarp) {
    const float logit = s.scores[e];
    s.scores[e] =
        router.gate == Gate::kSoftmax ? expf(logit - peak) / mass : 1 / (1 + expf(-logit));
    s.keys[e] = RankKey(router.bias.data != nullptr ? s.scores[e] + bias[e] : logit);
  }
  __syncwarp();
}

__device__ inline void ExcludeWorstRuns(const Router& router, int experts, const float* bias,
                                        const SelectionScratch& s) {
  const int length = experts / router.runs;
  for (int run = Lane(); run < router.runs; run += kWarp) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int e = run * length; e < (run + 1) * length; ++e) {
      const float value = s.scores[e] + bias[e];
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    s.run_keys[run] = RankKey(length > 1 ? best + second : best);
  }
  __syncwarp();
  for (int run = Lane(); run < router.runs; run += kWarp) {
    int better = 0;
    for (int other = 0; other < router.runs; ++other) {
      const uint32_t key = s.run_keys[other];
      better += key > s.run_keys[run] || (key == s.run_keys[run] && other < run) ? 1 : 0;
    }
    if (better < router.kept_runs) continue;
    for (int e = run * length; e < (run + 1) * length; ++e) s.keys[e] = kExcludedKey;
  }
  __syncwarp();
}

struct Choice {
  int expert;
  float weight;
};

// Lane i gets the i-th choice, for i below top_k. `bias` is zero where the router has none.
__device__ inline Choice SelectExperts(const Router& router, int experts, int top_k,
                                       const float* bias, const SelectionScratch& s) {
  ApplyGate(router, experts, bias, s);
  if (router.kept_runs < router.runs) ExcludeWorstRuns(router, experts, bias, s);
  // Each lane offers the best of a run of experts, so the first lane that has the best key has the
  // lowest id.
  const int each = CeilDiv(experts, kWarp);
  const int end = min(experts, (Lane() + 1) * each);
  uint32_t* chosen = s.run_keys;  // Which have served.
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    uint32_t best_key = kTakenKey;
    int best = 0;
#pragma unroll 2
    for (int e = Lane() * each; e < end; ++e) {
      if (s.keys[e] > best_key) best_key = s.keys[best = e];
    }
    const unsigned holders =
        __ballot_sync(kAllLanes, best_key == __reduce_max_sync(kAllLanes, best_key));
    if (Lane() == __ffs(holders) - 1) {
      s.keys[best] = kTakenKey;
      chosen[choice] = best;
    }
  }
  __syncwarp();
  Choice own = {};
  if (Lane() < top_k) own = {static_cast<int>(chosen[Lane()]), s.scores[chosen[Lane()]]};
  const float sum = WarpSum(own.weight);
  own.weight =
      router.scale * (router.normalize ? own.weight / fmaxf(sum, router.least_sum) : own.weight);
  return own;
}

}  // namespace waybill::cuda
