// Functions built from exactly rounded operations alone. A library's would differ by processor.
#if defined(WAYBILL_CPU_SIMD_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_MATH_INL_H_
#undef WAYBILL_CPU_SIMD_MATH_INL_H_
#else
#define WAYBILL_CPU_SIMD_MATH_INL_H_
#endif

#include <numbers>

#include "cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// ln 2 in two parts. The first is short, so that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f;
constexpr float kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);

// With integers, because the instruction for it flushes subnormals.
HWY_INLINE Floats RoundBf16(Floats x) {
  const Words odd = hn::And(hn::ShiftRight<16>(BitsOf(x)), SplatBits(1));
  const Words rounded = hn::Add(hn::Add(BitsOf(x), SplatBits(0x7fff)), odd);
  return hn::IfThenElse(hn::IsNaN(x), FromBits(SplatBits(0x7fff0000)),
                        FromBits(hn::And(rounded, SplatBits(0xffff0000))));
}

// Coefficients start with the highest power's.
template <size_t kTerms>
HWY_INLINE Floats Polynomial(Floats x, const float (&coefficients)[kTerms]) {
  Floats sum = Splat(coefficients[0]);
  HWY_UNROLL(8)
  for (size_t i = 1; i < kTerms; ++i) sum = hn::MulAdd(sum, x, Splat(coefficients[i]));
  return sum;
}

// Zero below -87 and infinite above 88. A NaN stays one.
HWY_INLINE Floats Exp(Floats x) {
  // The sum's low bits are the biased exponent of the nearest power of two.
  const Floats shifter = Splat(0x1.8p23f + 127);
  const Floats shifted = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), shifter);
  const Floats n = hn::Sub(shifted, shifter);
  const Floats rest = hn::NegMulAdd(n, Splat(kLn2Low), hn::NegMulAdd(n, Splat(kLn2High), x));
  const Floats series =
      Polynomial(rest, {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f});
  const Floats result = hn::Mul(series, FromBits(hn::ShiftLeft<23>(BitsOf(shifted))));
  return hn::IfThenElse(hn::Gt(x, Splat(88)), Splat(kInfinity),
                        hn::IfThenZeroElse(hn::Lt(x, Splat(-87)), result));
}

// Requires a positive, normal x.
HWY_INLINE Floats Log(Floats x) {
  // x = 2^n * m, with m between the roots of 1/2 and 2. Then ln m = 2 atanh((m - 1) / (m + 1)).
  const Ints bits = hn::BitCast(kI32, x);
  const Ints least = hn::BitCast(kI32, Splat(std::numbers::sqrt2_v<float> / 2));
  const Ints exponent = hn::ShiftRight<23>(hn::Sub(bits, least));
  const Floats m = hn::BitCast(kF32, hn::Sub(bits, hn::ShiftLeft<23>(exponent)));
  const Floats s = hn::Div(hn::Sub(m, Splat(1)), hn::Add(m, Splat(1)));
  const Floats series = Polynomial(hn::Mul(s, s), {2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f});
  const Floats n = hn::ConvertTo(kF32, exponent);
  return hn::MulAdd(n, Splat(kLn2High), hn::MulAdd(s, series, hn::Mul(n, Splat(kLn2Low))));
}

// ln(1 + x), for x > -1. The second term restores what rounding 1 + x loses.
HWY_INLINE Floats Log1p(Floats x) {
  const Floats sum = hn::Add(x, Splat(1));
  return hn::Add(Log(sum), hn::Div(hn::Sub(x, hn::Sub(sum, Splat(1))), sum));
}

// Both require a normal v below 1.
HWY_INLINE Floats GumbelNoise(Floats v) { return hn::Neg(Log(hn::Neg(Log1p(hn::Neg(v))))); }

// A cheap bound on that. The noise is below -ln v, and a float's bits rise no faster than its
// logarithm. The margin covers rounding.
HWY_INLINE Floats MostGumbelNoise(Floats v) {
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  return hn::NegMulAdd(hn::ConvertTo(kF32, hn::BitCast(kI32, v)), Splat(kLn2 * 0x1p-23f),
                       Splat(127 * kLn2 + 0.01f));
}

HWY_INLINE Floats Sigmoid(Floats x) {
  return hn::Div(Splat(1), hn::Add(Splat(1), Exp(hn::Neg(x))));
}

struct Turn {
  Floats cosine, sine;
};

// In double, since the angles of a long context span many thousands of turns.
inline Turn TurnBy(Floats angles) {
  constexpr int kLastPower = 24;
  const hn::ScalableTag<double> d;
  const hn::Rebind<float, decltype(d)> half;
  const auto one = hn::Set(d, 1);
  hn::Vec<decltype(half)> cosines[2], sines[2];
  for (int i = 0; i < 2; ++i) {
    const auto angle = i == 0 ? hn::PromoteLowerTo(d, angles) : hn::PromoteUpperTo(d, angles);
    const auto turns = hn::Round(hn::Mul(angle, hn::Set(d, std::numbers::inv_pi / 2)));
    const auto x = hn::NegMulAdd(turns, hn::Set(d, 2 * std::numbers::pi), angle);
    const auto square = hn::Mul(x, x);
    auto cosine = one;
    auto sine = one;
    for (int n = kLastPower; n > 0; n -= 2) {
      cosine = hn::NegMulAdd(hn::Mul(square, hn::Set(d, 1.0 / (n * (n - 1)))), cosine, one);
      sine = hn::NegMulAdd(hn::Mul(square, hn::Set(d, 1.0 / (n * (n + 1)))), sine, one);
    }
    cosines[i] = hn::DemoteTo(half, cosine);
    sines[i] = hn::DemoteTo(half, hn::Mul(sine, x));
  }
  return {hn::Combine(kF32, cosines[1], cosines[0]), hn::Combine(kF32, sines[1], sines[0])};
}

// Mix32() and RandomWord() of base/hash.h, for a counter in each lane.
HWY_INLINE Words MixWords(Words x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), SplatBits(0x85ebca6b));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), SplatBits(0xc2b2ae35));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

HWY_INLINE Words RandomWords(uint64_t key, Words counters) {
  return MixWords(hn::Add(MixWords(hn::Xor(counters, SplatBits(key))), SplatBits(key >> 32)));
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
