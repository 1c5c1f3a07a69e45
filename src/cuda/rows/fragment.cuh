// Turns a wgmma's results into the next GEMM's input, where a quad of lanes holds a whole group.
#pragma once

#include "cuda/layout.h"
#include "cuda/warp.cuh"

namespace waybill::cuda {

constexpr int kFragmentPairs = kGroupSize / 8;

// A lane holds a pair of every eight values, in bf16. By a whole warp, whose quads store their rows
// if they are `present`. Requires buffer.takes_lone_groups().
__device__ inline void StoreFragment(const uint32_t (&pairs)[kFragmentPairs],
                                     const RowBuffer& buffer, int row, int group, bool present) {
  const int lane = Lane() % 4;
  if (buffer.scheme.activation == Element::kBf16) {
    if (!present) return;
#pragma unroll
    for (int i = 0; i < kFragmentPairs; ++i) {
      *reinterpret_cast<uint32_t*>(buffer.At(row, group * 2 * kGroupSize + i * 16 + lane * 4)) =
          pairs[i];
    }
    return;
  }
  float values[2 * kFragmentPairs];
  float peak = 0;
#pragma unroll
  for (int i = 0; i < kFragmentPairs; ++i) {
    const float2 pair = UnpackBf16(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
    peak = fmaxf(peak, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }
  for (const int mask : {1, 2}) peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, mask));
  const Scaling scaling = ScalingFor(Element::kE4m3, peak, kActivationFloor);
  if (present && lane == 0) buffer.scales[group * buffer.capacity + row] = scaling.scale;

  // Two exchanges give each lane eight adjacent codes, so that a quad writes a whole sector.
  const auto four_codes = [&](int first) {
    const uint32_t own = PackE4m3(values + first, scaling.multiplier);
    return __byte_perm(own, __shfl_xor_sync(kAllLanes, own, 1), lane % 2 == 0 ? 0x5410 : 0x3276);
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = four_codes(8 * i);
    const uint32_t high = four_codes(8 * i + 4);
    const uint32_t other = __shfl_xor_sync(kAllLanes, lane < 2 ? high : low, 2);
    if (present) {
      *reinterpret_cast<uint2*>(buffer.At(row, group * kGroupSize + i * 32 + lane * 8)) =
          lane < 2 ? uint2{low, other} : uint2{other, high};
    }
  }
}

}  // namespace waybill::cuda
