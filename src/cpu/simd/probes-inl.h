// Loops that do nothing but read, or nothing but multiply.
#if defined(WAYBILL_CPU_SIMD_PROBES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_PROBES_INL_H_
#undef WAYBILL_CPU_SIMD_PROBES_INL_H_
#else
#define WAYBILL_CPU_SIMD_PROBES_INL_H_
#endif

#include "cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

inline void ProbeMemory(std::span<const std::byte> bytes, int streams) {
  constexpr size_t kStep = 256;
  const size_t length = bytes.size() / streams;
  Words all = hn::Zero(kU32);
  for (size_t at = 0; at < length; at += kStep) {
    for (int stream = 0; stream < streams; ++stream) {
      const auto* words = reinterpret_cast<const uint32_t*>(&bytes[stream * length + at]);
      HWY_UNROLL(16)
      for (size_t i = 0; i < kStep / sizeof(uint32_t); i += kLanes) {
        all = hn::Or(all, hn::Load(kU32, words + i));
      }
    }
  }
  hwy::PreventElision(hn::ReduceMax(kU32, all));
}

// Repeats step(factor, two sums) on enough sums to hide its latency, and returns the number of
// 32-bit lanes that it has added to.
template <class Tag>
HWY_INLINE size_t RepeatOnSums(Tag tag, const auto& step) {
  constexpr int kRounds = 32768;
  constexpr int kFactors = 64;
  hn::Vec<Tag> sums[kTileRows][2];
  // The compiler must not know the values, nor that any two are equal.
  volatile uint32_t unknown = 0x3c003c00;
  ForEachSum<kTileRows, 2>([&](int r, int v)
                               HWY_ATTR { sums[r][v] = hn::BitCast(tag, SplatBits(unknown)); });
  uint32_t factors[kFactors + kTileRows];
  for (uint32_t& factor : factors) factor = unknown;
  HWY_UNROLL(1)
  for (int round = 0; round < kRounds; ++round) {
    HWY_UNROLL(6)
    for (int r = 0; r < kTileRows; ++r) step(SplatBits(factors[round % kFactors + r]), sums[r]);
  }
  ForEachSum<kTileRows, 2>(
      [&](int r, int v) HWY_ATTR { unknown = hn::ReduceMax(kU32, hn::BitCast(kU32, sums[r][v])); });
  return Product(kRounds, kTileRows, 2, kLanes);
}

template <class Machine>
HWY_FLATTEN size_t ProbeArithmetic(Format weights) {
  const volatile uint32_t unknown = 0x03020100;
  const Words columns[2] = {SplatBits(unknown), SplatBits(unknown)};
  if (weights == Format::kF32) {
    return RepeatOnSums(kF32, [](Words x, Floats* two) HWY_ATTR {
      two[0] = hn::MulAdd(FromBits(x), FromBits(x), two[0]);
      two[1] = hn::MulAdd(FromBits(x), FromBits(x), two[1]);
    });
  }
  const std::conditional_t<Machine::kQuadDot, decltype(kI32), decltype(kI16)> tag{};
  const size_t lanes =
      RepeatOnSums(tag, [&](Words x, auto* two) HWY_ATTR { AddQuads(columns, x, two); });
  return 4 * lanes / PassesFor<Machine>(weights);
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
