// Top-k, top-p and min-p, and the set of tokens that they keep.
#pragma once

#include <cstdint>

#include "cuda/sampling/distribution.cuh"
#include "cuda/sampling/row.cuh"
#include "cuda/sampling/select.cuh"
#include "device/step.h"

namespace waybill::cuda::sampling {

struct TopKQuery {
  static constexpr bool kCounts = true;
  const Distribution& distribution;
  uint64_t top_k;

  __device__ uint32_t KeyOf(TokenId, float value) const {
    return __float_as_uint(distribution.Gap(value));
  }
  __device__ uint64_t WeightOf(float value) const { return distribution.Gap(value) < kInfinity; }
  __device__ uint64_t Wanted(uint64_t total) const { return min(top_k, total); }
};

struct TopPQuery {
  static constexpr bool kCounts = false;
  // The largest token's weight. Rounding then moves under 2^-18 of the mass of any vocabulary.
  static constexpr float kUnit = 0x1p36f;
  const Distribution& distribution;
  float top_p;

  __device__ uint32_t KeyOf(TokenId, float value) const {
    return __float_as_uint(distribution.Gap(value));
  }
  __device__ uint64_t WeightOf(float value) const {
    return __float2ull_rn(distribution.Mass(distribution.Gap(value)) * kUnit);
  }
  __device__ uint64_t Wanted(uint64_t total) const {
    const uint64_t share = __double2ull_ru(static_cast<double>(total) * top_p);
    return max(uint64_t{1}, min(share, total));
  }
};

// Requires a temperature above 0.
__device__ inline void Cut(Row& row, SelectMemory& memory, const Draw& draw,
                           Distribution& distribution) {
  if (draw.top_k > 0 && draw.top_k < row.vocabulary()) {
    const TopKQuery query = {distribution, static_cast<uint64_t>(draw.top_k)};
    distribution.CutBeyond(Select(row, memory, query));
  }
  if (draw.top_p < 1) {
    distribution.CutBeyond(Select(row, memory, TopPQuery{distribution, draw.top_p}));
  }
  if (draw.min_p > 0) {
    distribution.CutBeyond(__float_as_uint(fabsf(logf(draw.min_p) * draw.temperature)));
  }
}

__device__ inline void WriteKeptSet(const Row& row, const Distribution& distribution,
                                    uint32_t* words) {
  for (int i = Row::thread(); i < row.size(); i += kThreads) {
    const TokenId token = row.first() + i;
    const uint32_t word = __ballot_sync(kAllLanes, distribution.Gap(row[token]) < kInfinity);
    if (token % kWarp == 0 && token < row.vocabulary()) words[token / kWarp] = word;
  }
}

}  // namespace waybill::cuda::sampling
