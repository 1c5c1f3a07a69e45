// Loads, stores and reductions whose results do not depend on the width of a vector.
#if defined(WAYBILL_CPU_SIMD_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_VECTOR_INL_H_
#undef WAYBILL_CPU_SIMD_VECTOR_INL_H_
#else
#define WAYBILL_CPU_SIMD_VECTOR_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

#include "cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::Rebind<uint16_t, decltype(kU32)> kU16;  // As many lanes, in a narrower vector.
constexpr hn::Rebind<uint8_t, decltype(kU32)> kU8;
constexpr int kLanes = hn::MaxLanes(kF32);

using Floats = hn::Vec<decltype(kF32)>;
using Ints = hn::Vec<decltype(kI32)>;
using Words = hn::Vec<decltype(kU32)>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats Splat(float x) { return hn::Set(kF32, x); }
HWY_INLINE Words SplatBits(uint32_t x) { return hn::Set(kU32, x); }
HWY_INLINE Words BitsOf(Floats x) { return hn::BitCast(kU32, x); }
HWY_INLINE Floats FromBits(Words x) { return hn::BitCast(kF32, x); }

// Elements from `i` on of an array of `size`, with `fill` for those past its end.
HWY_INLINE Floats LoadAt(const float* data, int i, int size, float fill = 0) {
  if (HWY_LIKELY(i + kLanes <= size)) return hn::LoadU(kF32, data + i);
  return i < size ? hn::LoadNOr(Splat(fill), kF32, data + i, size - i) : Splat(fill);
}

// Requires i < size.
HWY_INLINE void StoreAt(Floats x, float* data, int i, int size) {
  if (HWY_LIKELY(i + kLanes <= size)) {
    hn::StoreU(x, kF32, data + i);
  } else {
    hn::StoreN(x, kF32, data + i, size - i);
  }
}

HWY_INLINE Floats FromBf16(hn::Vec<decltype(kU16)> bits) {
  return FromBits(hn::ShiftLeft<16>(hn::PromoteTo(kU32, bits)));
}

// Requires values that are rounded already.
HWY_INLINE void StoreBf16(Floats x, uint16_t* out) {
  hn::StoreU(hn::TruncateTo(kU16, hn::ShiftRight<16>(BitsOf(x))), kU16, out);
}

// The sum of the lanes of term(i), for every i that starts a vector. `term` must give zeros past
// `size`. Runs are summed apart, so that a vocabulary's small terms are not lost.
template <class Term>
HWY_INLINE double SumOf(int size, const Term& term) {
  constexpr int kRun = 1024;
  constexpr int kParts = kVirtualLanes / kLanes;
  double total = 0;
  for (int start = 0; start < size; start += kRun) {
    Floats parts[kParts];
    for (Floats& part : parts) part = hn::Zero(kF32);
    for (int i = start; i < std::min(size, start + kRun); i += kVirtualLanes) {
      HWY_UNROLL(4)
      for (int p = 0; p < kParts; ++p) parts[p] = hn::Add(parts[p], term(i + p * kLanes));
    }
    float lanes[kVirtualLanes];
    for (int i = 0; i < kVirtualLanes; i += kLanes) hn::StoreU(parts[i / kLanes], kF32, &lanes[i]);
    HWY_UNROLL(4)
    for (int half = kVirtualLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    total += lanes[0];
  }
  return total;
}

// The largest magnitude, or NaN if there is one: the bits are compared as integers.
inline float PeakOf(const float* data, int size) {
  Words peak = hn::Zero(kU32);
  for (int i = 0; i < size; i += kLanes) {
    peak = hn::Max(peak, BitsOf(hn::Abs(LoadAt(data, i, size))));
  }
  return std::bit_cast<float>(hn::ReduceMax(kU32, peak));
}

// The greater of two results of PeakOf().
HWY_INLINE float HigherPeak(float a, float b) {
  return std::bit_cast<uint32_t>(a) < std::bit_cast<uint32_t>(b) ? b : a;
}

// Unspecified if there is a NaN.
inline float MaxOf(const float* data, int size) {
  Floats largest = Splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) {
    largest = hn::Max(largest, LoadAt(data, i, size, -kInfinity));
  }
  return hn::ReduceMax(kF32, largest);
}

// The first place of the largest value. Any place, if there is a NaN.
inline int ArgMax(const float* data, int size) {
  const Floats largest = Splat(MaxOf(data, size));
  for (int i = 0; i < size; i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kF32, hn::Eq(LoadAt(data, i, size), largest));
    if (lane >= 0) return std::min(i + static_cast<int>(lane), size - 1);
  }
  return 0;
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
