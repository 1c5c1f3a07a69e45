// The one way to add a segment to those before it. Every rounding is spelled out, so that the
// compiler cannot treat its two users differently.
#pragma once

namespace waybill::cuda {

constexpr float kNoKeys = -1e30f;  // Finite, so that a wholly masked segment folds in as zero.

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Fold {
  float before, added;

  __device__ float operator()(float total, float segment) const {
    return __fmaf_rn(segment, added, __fmul_rn(total, before));
  }
};

struct SoftmaxTotal {
  float peak = kNoKeys;
  float mass = 0;

  __device__ Fold Add(float segment_peak, float segment_mass) {
    const float highest = fmaxf(peak, segment_peak);
    const Fold fold = {Exp2(__fsub_rn(peak, highest)), Exp2(__fsub_rn(segment_peak, highest))};
    peak = highest;
    mass = fold(mass, segment_mass);
    return fold;
  }

  __device__ float Normalize(float folded) const { return __fmul_rn(folded, __frcp_rn(mass)); }
};

}  // namespace waybill::cuda
