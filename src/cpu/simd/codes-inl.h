// Between numbers and codes, by the rules of quant/rounding.h.
#if defined(WAYBILL_CPU_SIMD_CODES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_CODES_INL_H_
#undef WAYBILL_CPU_SIMD_CODES_INL_H_
#else
#define WAYBILL_CPU_SIMD_CODES_INL_H_
#endif

#include "cpu/simd/math-inl.h"
#include "quant/rounding.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

constexpr float kLeastNormalE4m3 = 0x1p-6f;
constexpr uint32_t kE4m3ExponentShift = 120 << 23;  // From e4m3's bias to fp32's.

// The Hadamard transform of one group, in place.
inline void Rotate(float* group) {
  constexpr int kVectors = kGroupSize / kLanes;
  Floats x[kVectors];
  HWY_UNROLL(32)
  for (int v = 0; v < kVectors; ++v) x[v] = hn::LoadU(kF32, group + Product(v, kLanes));
  const Ints lanes = hn::Iota(kI32, 0);
  HWY_UNROLL(4)
  for (int stride = 1; stride < kLanes; stride *= 2) {
    const auto partners = hn::IndicesFromVec(kF32, hn::Xor(lanes, hn::Set(kI32, stride)));
    const auto second = hn::RebindMask(kF32, hn::TestBit(lanes, hn::Set(kI32, stride)));
    const Floats signs = hn::IfThenElse(second, Splat(-1), Splat(1));
    HWY_UNROLL(32)
    for (Floats& v : x) v = hn::MulAdd(v, signs, hn::TableLookupLanes(v, partners));
  }
  HWY_UNROLL(5)
  for (int stride = 1; stride < kVectors; stride *= 2) {
    HWY_UNROLL(32)
    for (int v = 0; v < kVectors; ++v) {
      if ((v & stride) != 0) continue;
      const Floats first = x[v];
      x[v] = hn::Add(first, x[v + stride]);
      x[v + stride] = hn::Sub(first, x[v + stride]);
    }
  }
  HWY_UNROLL(32)
  for (int v = 0; v < kVectors; ++v) hn::StoreU(x[v], kF32, group + Product(v, kLanes));
}

// One group of a row that is rotated in runs of `size` inputs, or not at all if that is 0.
// `read(group, values)` gives any group as it was.
template <class Read>
void ReadRotated(const Read& read, int group, int size, float* values) {
  if (size <= kGroupSize) {
    read(group, values);
    if (size > 0) Rotate(values);
    return;
  }
  const int stride = size / 2 / kGroupSize;
  float partner[kGroupSize];
  ReadRotated(read, group, size / 2, values);
  ReadRotated(read, group ^ stride, size / 2, partner);
  const Floats sign = Splat((group & stride) != 0 ? -1.0f : 1.0f);
  for (int k = 0; k < kGroupSize; k += kLanes) {
    hn::StoreU(hn::MulAdd(hn::LoadU(kF32, values + k), sign, hn::LoadU(kF32, partner + k)), kF32,
               values + k);
  }
}

// FromE4m3(ToE4m3(x)). Adding 2^20 times the leading power of two leaves three bits below it.
HWY_INLINE Floats RoundE4m3(Floats x) {
  const Floats magnitude = hn::Min(hn::Abs(x), Splat(448));
  const Floats power = hn::Max(hn::And(magnitude, Splat(kInfinity)), Splat(kLeastNormalE4m3));
  const Floats shifter = hn::Mul(power, Splat(0x1p20f));
  return hn::CopySignToAbs(hn::Sub(hn::Add(magnitude, shifter), shifter), x);
}

// These two treat a subnormal code as a normal one whose exponent is zero, and correct its value
// linearly. That keeps fp32 subnormals, which are slow on some processors, out of the way.
HWY_INLINE Words EncodeE4m3(Floats rounded) {
  const Floats magnitude = hn::Abs(rounded);
  const Floats as_normal =
      hn::Max(magnitude, hn::MulAdd(magnitude, Splat(0.5f), Splat(kLeastNormalE4m3 / 2)));
  return hn::Or(hn::ShiftRight<20>(hn::Sub(BitsOf(as_normal), SplatBits(kE4m3ExponentShift))),
                hn::ShiftLeft<7>(hn::ShiftRight<31>(BitsOf(rounded))));
}

HWY_INLINE Floats DecodeE4m3(Words top_byte) {
  const Words fields = hn::And(hn::ShiftRight<4>(top_byte), SplatBits(0x07f00000));
  const Floats as_normal = FromBits(hn::Add(fields, SplatBits(kE4m3ExponentShift)));
  const Floats magnitude =
      hn::Min(as_normal, hn::MulSub(as_normal, Splat(2), Splat(kLeastNormalE4m3)));
  return hn::CopySignToAbs(magnitude, FromBits(top_byte));
}

// The number that the `i`th code of each word stands for.
template <Format kFormat>
HWY_INLINE Floats Decode(Words words, int i) {
  const int shift = CodeShift(kFormat, i);
  if constexpr (kFormat == Format::kF32) {
    return FromBits(words);
  } else if constexpr (kFormat == Format::kBf16) {
    return FromBits(i == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, SplatBits(0xffff0000)));
  } else if constexpr (kFormat == Format::kE4m3) {
    return DecodeE4m3(hn::ShiftLeftSame(words, 24 - shift));
  } else {
    // A small integer in the low bits of 2^23 adds itself to it.
    const Words mask = SplatBits((1 << CodeBits(kFormat)) - 1);
    const Words sum = hn::OrAnd(BitsOf(Splat(0x1p23f)), hn::ShiftRightSame(words, shift), mask);
    return hn::Sub(FromBits(sum), Splat(0x1p23f + CodeOffset(kFormat)));
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
