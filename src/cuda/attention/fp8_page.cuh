// One KV head of a page of the FP8 cache: the codes of its 64 keys and then its 64 values, a row of
// bytes for each, and then a word of scale for each row.
//
// A word holds a pair of the row's first half and the same pair of its second. Their bits lie so
// that five instructions make two bf16 pairs of it, each 2^-120 times its codes.
#pragma once

#include "cuda/layout.h"
#include "cuda/warp.cuh"
#include "quant/cache_scale.h"

namespace waybill::cuda {

constexpr int kFp8Rows = 2 * kPageTokens;

// By a whole warp, whose lanes hold four bf16 each, and zeros beyond the head's end.
__device__ inline void StoreFp8Row(uint2 four, std::byte* page, int row, int padded_dim) {
  const float2 low = UnpackBf16(four.x);
  const float2 high = UnpackBf16(four.y);
  const float values[4] = {low.x, low.y, high.x, high.y};
  uint32_t peak = 0;  // As bits, which rank a NaN highest.
  for (const float value : values) peak = max(peak, __float_as_uint(value) & 0x7fffffff);
  const float scale = CacheScale(__uint_as_float(__reduce_max_sync(kAllLanes, peak)));
  const uint32_t first = PackE4m3(values, 1 / scale);
  const uint32_t second = __shfl_down_sync(kAllLanes, first, padded_dim / 8);
  const auto word = [&](int selector) {
    const uint32_t a = __byte_perm(first, 0, selector);
    const uint32_t b = __byte_perm(second, 0, selector);
    return (a & 0x00800080) << 8 | (a & 0x007f007f) << 4 | (b & 0x00800080) << 4 |
           (b & 0x00700070) << 8 | (b & 0x000f000f);
  };
  if (Lane() < padded_dim / 8) {
    reinterpret_cast<uint2*>(page + row * padded_dim)[Lane()] = {word(0x4140), word(0x4342)};
  }
  if (Lane() == 0) {
    reinterpret_cast<uint32_t*>(page + kFp8Rows * padded_dim)[row] =
        PackBf16(scale * 0x1p120f, scale * 0x1p120f);
  }
}

__device__ inline uint32_t MultiplyBf16(uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Writes the page as a bf16 cache would hold it, with zeros after its first `keys` positions. By
// kThreads threads, of which this is `thread`. Both pages are in shared memory.
template <int kDim, int kThreads>
__device__ void WidenFp8Page(const std::byte* page, int keys, int thread, std::byte* out) {
  constexpr int kRowThreads = kDim / 16;
  const auto* scales = reinterpret_cast<const uint32_t*>(page + kFp8Rows * kDim);
  const int element = thread % kRowThreads * 8;
#pragma unroll 1
  for (unsigned row = thread / kRowThreads; row < kFp8Rows; row += kThreads / kRowThreads) {
    const uint4 codes = *reinterpret_cast<const uint4*>(page + row * kDim + 2 * element);
    const int position = row % kPageTokens;
    const uint32_t scale = position < keys ? scales[row] : 0;
    const auto first = [&](uint32_t x) { return MultiplyBf16(x & 0x87f087f0, scale); };
    const auto second = [&](uint32_t x) {
      return MultiplyBf16((x << 4 & 0x80f080f0) | (x >> 4 & 0x07000700), scale);
    };
    const unsigned at = row / kPageTokens * (HeadPageBytes(kDim) / 2) + position * kSlabBytes +
                        (2 * element ^ position % 8 * 16);
    *reinterpret_cast<uint4*>(out + at) = {first(codes.x), first(codes.y), first(codes.z),
                                           first(codes.w)};
    *reinterpret_cast<uint4*>(out + (at ^ (kDim == 64 ? kSlabBytes / 2 : kPageSlabBytes))) = {
        second(codes.x), second(codes.y), second(codes.z), second(codes.w)};
  }
}

}  // namespace waybill::cuda
