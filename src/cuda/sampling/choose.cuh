// Picks the token: the largest value, or the largest after Gumbel noise.
#pragma once

#include <cstdint>
#include <numbers>

#include "cuda/sampling/distribution.cuh"
#include "cuda/sampling/row.cuh"
#include "device/sampling.h"

namespace waybill::cuda::sampling {

// A thread's best token so far. Tokens must be offered in rising order, so that ties keep the
// lowest.
struct alignas(8) Candidate {
  float score;
  TokenId token;

  __device__ void Offer(TokenId other, float other_score) {
    if (other_score > score) *this = {other_score, other};
  }
};

__device__ inline TokenId Winner(Row& row, Candidate best) {
  const auto better = [](Candidate a, Candidate b) {
    return a.score > b.score || (a.score == b.score && a.token < b.token) ? a : b;
  };
  return row.Reduce(best, better).token;
}

__device__ inline TokenId ChooseGreedily(Row& row) {
  Candidate best = {-kInfinity, kNoToken};
  row.ForEach([&](TokenId token, float value) { best.Offer(token, value); });
  return Winner(row, best);
}

// The exact score takes a division and two logarithms. A warp computes it only when a cheap upper
// bound reaches the best score that it has seen, which leaves the winner as it is.
__device__ inline TokenId ChooseRandomly(Row& row, const Distribution& distribution,
                                         uint64_t noise_key) {
  constexpr float kLeastNoise = -3;  // So the largest token scores more than this.
  constexpr float kSlack = 0.01f;    // Far more than the bound's rounding errors.
  Candidate best = {-kInfinity, kNoToken};
  float bar = kLeastNoise;
  row.ForEach([&](TokenId token, float value) {
    const float gap = distribution.Gap(value);
    const float v = UnitInterval(RandomWord(noise_key, token));
    // The noise is at most -log(v), since -log1p(-v) >= v.
    const float bound =
        fmaf(distribution.Log2Mass(gap) - __log2f(v), std::numbers::ln2_v<float>, kSlack);
    if (!__any_sync(kAllLanes, bound >= bar)) return;
    if (bound >= bar) best.Offer(token, distribution.LogMass(gap) - logf(-log1pf(-v)));
    // The bits of floats that are not negative order as they do.
    const uint32_t lead = __float_as_uint(fmaxf(best.score, kLeastNoise) - kLeastNoise);
    bar = __uint_as_float(__reduce_max_sync(kAllLanes, lead)) + kLeastNoise;
  });
  return Winner(row, best);
}

}  // namespace waybill::cuda::sampling
