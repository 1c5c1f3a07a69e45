// Reductions and conversions that several kernels share. Whole warps, or blocks, must call them.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "quant/rounding.h"

namespace waybill::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarp); }

// Through a shuffle, which tells the compiler that branches on it are uniform.
__device__ inline int WarpIndex() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
}

__device__ inline float WarpSum(float x) {
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) x += __shfl_xor_sync(kAllLanes, x, mask);
  return x;
}

// Requires x >= 0, for then floats are ordered as their bits are.
__device__ inline float WarpPeak(float x) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x)));
}

// Applies a warp's reduction to the block. Zero must be its identity.
template <float (*kReduce)(float)>
__device__ float BlockReduce(float x) {
  __shared__ float of_warp[kWarp];
  x = kReduce(x);
  __syncthreads();  // An earlier call may still be reading.
  if (Lane() == 0) of_warp[threadIdx.x / kWarp] = x;
  __syncthreads();
  return kReduce(Lane() < blockDim.x / kWarp ? of_warp[Lane()] : 0.0f);
}

// The Hadamard transform of each run of `size` values, of which a lane holds kCount consecutive
// ones. Requires at least a group, and at most what the warp holds.
template <int kCount>
__device__ void Rotate(float (&values)[kCount], int size) {
#pragma unroll
  for (int stride = 1; stride < kCount; stride *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & stride) != 0) continue;
      const float u = values[i];
      values[i] = u + values[i + stride];
      values[i + stride] = u - values[i + stride];
    }
  }
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) {
    if (mask * kCount >= kGroupSize && mask * kCount >= size) break;  // No branch within a group.
    const float sign = (Lane() & mask) != 0 ? -1.0f : 1.0f;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, mask));
  }
}

// One instruction each, within two units in the last place. They flush subnormal numbers.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ inline float2 UnpackBf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Four values, each times `multiplier`, rounded as ToE4m3() rounds.
__device__ inline uint32_t PackE4m3(const float* values, float multiplier) {
  uint32_t codes;
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(values[0] * multiplier), "f"(values[1] * multiplier), "f"(values[2] * multiplier),
        "f"(values[3] * multiplier));
  return codes;
}

// Likewise for either type of code.
__device__ inline uint32_t PackCodes(Element element, const float* values, float multiplier) {
  if (element == Element::kE4m3) return PackE4m3(values, multiplier);
  const auto code = [&](int i) { return RoundToInt(values[i] * multiplier); };
  return __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40),
                     0x5410);
}

}  // namespace waybill::cuda
