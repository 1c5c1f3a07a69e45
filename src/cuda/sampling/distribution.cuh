// A softmax over a row, with its tail cut off.
#pragma once

#include <cfloat>
#include <numbers>

#include "cuda/sampling/row.cuh"

namespace waybill::cuda::sampling {

// Tokens are compared by their gap: how far their value lies below the largest. A gap is never
// negative, so its bits order as it does, and it is infinite for a token that is forbidden or cut.
class Distribution {
 public:
  // `peak` is the largest value. Temperature 0 counts as 1.
  __device__ Distribution(float peak, float temperature)
      : peak_(peak),
        temperature_(temperature > 0 ? temperature : 1),
        // Neither 0 nor infinite, or a gap of 0 or infinity would give NaN.
        rate_(fmaxf(FLT_MIN, fminf(FLT_MAX, std::numbers::log2e_v<float> / temperature_))) {}

  // Cuts the tokens whose gap has larger bits than these.
  __device__ void CutBeyond(uint32_t gap_bits) {
    widest_ = __uint_as_float(min(gap_bits, __float_as_uint(widest_)));
  }

  __device__ float Gap(float value) const {
    const float gap = fabsf(peak_ - value);
    return gap <= widest_ ? gap : kInfinity;
  }

  // The logarithm of a token's mass, on a scale where the largest has mass 1. Never -0.
  __device__ float LogMass(float gap) const { return (0 - gap) / temperature_; }
  // Saves the division, and errs by a few units in the last place.
  __device__ float Log2Mass(float gap) const { return -gap * rate_; }
  __device__ float Mass(float gap) const { return exp2f(Log2Mass(gap)); }

 private:
  float peak_;
  float temperature_;
  float rate_;
  float widest_ = FLT_MAX;
};

}  // namespace waybill::cuda::sampling
