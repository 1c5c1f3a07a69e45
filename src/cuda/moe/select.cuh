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

__device__ inline float KeyValue(uint32_t key) {
  return __uint_as_float(key >> 31 == 1 ? key & 0x7fffffff : ~key);
}

// Arrays in shared memory, with an element for each expert.
struct SelectionScratch {
  float* scores;  // The logits at first, before the norm's factor.
  uint32_t* keys;
  uint32_t* run_keys;
};

// A lane's run of consecutive experts. The count is a constant where the arrays are registers.
template <class Count>
struct Hand {
  Count count;
  int first;
  int present;  // Of the count.
  float* scores;
  uint32_t* keys;
};

// Turns the logits into scores and keys.
template <class Count>
__device__ void ApplyGate(const Router& router, float factor, const float* bias,
                          const SelectionScratch& s, const Hand<Count>& hand) {
  const bool softmax = router.gate == Gate::kSoftmax;
  float peak = -INFINITY;
#pragma unroll
  for (int i = 0; i < hand.count; ++i) {
    hand.scores[i] = i < hand.present ? s.scores[hand.first + i] * factor : -INFINITY;
    hand.keys[i] = RankKey(hand.scores[i]);
    peak = fmaxf(peak, hand.scores[i]);
  }
  peak = KeyValue(__reduce_max_sync(kAllLanes, RankKey(peak)));
  float mass = 0;
#pragma unroll
  for (int i = 0; i < hand.count; ++i) {
    hand.scores[i] = expf(softmax ? hand.scores[i] - peak : -hand.scores[i]);
    mass += hand.scores[i];
  }
  mass = WarpSum(mass);
#pragma unroll
  for (int i = 0; i < hand.count; ++i) {
    float& score = hand.scores[i];
    score = (softmax ? score : 1) * Reciprocal(softmax ? mass : 1 + score);
    const uint32_t biased = RankKey(score + (i < hand.present ? bias[hand.first + i] : 0));
    const uint32_t key = router.bias.data != nullptr ? biased : hand.keys[i];
    hand.keys[i] = i < hand.present ? key : kTakenKey;
  }
}

__device__ inline void ExcludeWorstRuns(const Router& router, int experts, const float* bias,
                                        const SelectionScratch& s) {
  const int length = experts / router.runs;
#pragma unroll 1
  for (int run = Lane(); run < router.runs; run += kWarp) {
    float best = -INFINITY;
    float second = -INFINITY;
#pragma unroll 1
    for (int e = run * length; e < (run + 1) * length; ++e) {
      const float value = s.scores[e] + bias[e];
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    s.run_keys[run] = RankKey(length > 1 ? best + second : best);
  }
  __syncwarp();
#pragma unroll 1
  for (int run = Lane(); run < router.runs; run += kWarp) {
    int better = 0;
#pragma unroll 1
    for (int other = 0; other < router.runs; ++other) {
      const uint32_t key = s.run_keys[other];
      better += key > s.run_keys[run] || (key == s.run_keys[run] && other < run) ? 1 : 0;
    }
    if (better < router.kept_runs) continue;
#pragma unroll 1
    for (int e = run * length; e < (run + 1) * length; ++e) s.keys[e] = kExcludedKey;
  }
  __syncwarp();
}

struct Choice {
  int expert;
  float weight;
};

// Leaves the choices' ids in `chosen`, best first, and their scores in the scratch. The first lane
// that has the best key has the lowest id.
template <class Count>
__device__ void TakeBest(int top_k, const Hand<Count>& hand, const SelectionScratch& s,
                         uint32_t* chosen) {
#pragma unroll
  for (int i = 0; i < hand.count; ++i) {
    if (i < hand.present) s.scores[hand.first + i] = hand.scores[i];
  }
  const unsigned up_to_own = (2u << Lane()) - 1;
#pragma unroll 1
  for (int choice = 0; choice < top_k; ++choice) {
    uint32_t best_key = kTakenKey;
    int best = 0;
#pragma unroll
    for (int i = 0; i < hand.count; ++i) {
      if (hand.keys[i] > best_key) best_key = hand.keys[best = i];
    }
    const unsigned holders =
        __ballot_sync(kAllLanes, best_key == __reduce_max_sync(kAllLanes, best_key));
    const bool takes = (holders & up_to_own) == 1u << Lane();
    if (takes) chosen[choice] = hand.first + best;
#pragma unroll
    for (int i = 0; i < hand.count; ++i)
      hand.keys[i] = takes && i == best ? kTakenKey : hand.keys[i];
  }
}

// Lane i gets the i-th choice, for i below top_k. `bias` is zero where the router has none.
__device__ inline Choice SelectExperts(const Router& router, int experts, int top_k, float factor,
                                       const float* bias, const SelectionScratch& s) {
  uint32_t* chosen = s.run_keys;  // Which have served by then.
  const auto in_registers = [&]<int kCount>(std::integral_constant<int, kCount> count) {
    float scores[kCount];
    uint32_t keys[kCount];
    const Hand<decltype(count)> hand = {count, Lane() * kCount, experts - Lane() * kCount, scores,
                                        keys};
    ApplyGate(router, factor, bias, s, hand);
    TakeBest(top_k, hand, s, chosen);
  };
  const bool excludes = router.kept_runs < router.runs;
  if (!excludes && experts <= 2 * kWarp) {
    in_registers(std::integral_constant<int, 2>());
  } else if (!excludes && experts <= 5 * kWarp) {
    in_registers(std::integral_constant<int, 5>());
  } else {
    const int each = CeilDiv(experts, kWarp);
    const int first = min(Lane() * each, experts);
    const int count = min(each, experts - first);
    const Hand<int> hand = {count, first, count, s.scores + first, s.keys + first};
    ApplyGate(router, factor, bias, s, hand);
    __syncwarp();
    if (excludes) ExcludeWorstRuns(router, experts, bias, s);
    TakeBest(top_k, hand, s, chosen);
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
