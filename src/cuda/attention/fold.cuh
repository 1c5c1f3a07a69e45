// The one way to add a segment to those before it. Every rounding is spelled out, so that the
// compiler cannot treat its two users differently.
#pragma once

#include "cuda/warp.cuh"

namespace waybill::cuda {

constexpr float kNoKeys = -1e30f;  // Finite, so that a wholly masked segment folds in as zero.

// Terms are powers of two relative to a level, which rises only when an exponent would be more than
// this above it. Floats lose no precision by that, and nearly all rescaling is spared.
constexpr float kHeadroom = 32;

__device__ inline bool MustRise(float level, float peak) {
  return __fsub_rn(peak, level) > kHeadroom;
}

struct Fold {
  float before, added;

  __device__ float Rescale(float total) const { return __fmul_rn(total, before); }
  __device__ float Add(float rescaled, float segment) const {
    return __fmaf_rn(segment, added, rescaled);
  }
  __device__ float operator()(float total, float segment) const {
    return Add(Rescale(total), segment);
  }
};

struct SoftmaxTotal {
  float level = kNoKeys;
  float mass = 0;

  __device__ Fold Add(float segment_level, float segment_mass) {
    const float raised = MustRise(level, segment_level) ? segment_level : level;
    const Fold fold = {Exp2(__fsub_rn(level, raised)), Exp2(__fsub_rn(segment_level, raised))};
    level = raised;
    mass = fold(mass, segment_mass);
    return fold;
  }

  __device__ float Normalize(float folded) const { return __fmul_rn(folded, __frcp_rn(mass)); }
};

}  // namespace waybill::cuda
