#include <gtest/gtest.h>

#include <cmath>

#include "cpu/simd/targets.h"
#include "quant/rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "math_test.cc"
#include <hwy/foreach_target.h>  // Repeats this file for each target; must precede highway.h.
#include <hwy/highway.h>
#include <hwy/targets.h>

#if HWY_NATIVE_FMA
#include "cpu/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {
namespace {

// About 20,000 floats of one sign, evenly spread over the exponents.
std::vector<float> Spread(float from, float to) {
  std::vector<float> values;
  const auto last = std::bit_cast<uint32_t>(to);
  const uint32_t step = (last - std::bit_cast<uint32_t>(from)) / 20011;
  for (auto bits = std::bit_cast<uint32_t>(from); bits < last; bits += step) {
    values.push_back(std::bit_cast<float>(bits));
  }
  values.push_back(to);
  return values;
}

// In units of 2^-24, the relative error of rounding to fp32 at its worst.
double WorstError(Floats (*ours)(Floats), double (*exact)(double), float from, float to) {
  double worst = 0;
  for (const float x : Spread(from, to)) {
    const double error = std::abs(hn::GetLane(ours(Splat(x))) / exact(x) - 1) * 0x1p24;
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
  }
  return worst;
}

void CheckExp() {
  EXPECT_LT(WorstError(Exp, std::exp, 1e-3f, 88), 2);
  EXPECT_LT(WorstError(Exp, std::exp, -1e-3f, -87), 2);
  EXPECT_EQ(hn::GetLane(Exp(Splat(0))), 1);
  EXPECT_EQ(hn::GetLane(Exp(Splat(-kInfinity))), 0);
  EXPECT_EQ(hn::GetLane(Exp(Splat(-1e30f))), 0);
  EXPECT_EQ(hn::GetLane(Exp(Splat(1e30f))), kInfinity);
  EXPECT_TRUE(std::isnan(hn::GetLane(Exp(Splat(NAN)))));
}

void CheckLog() {
  EXPECT_LT(WorstError(Log, std::log, 0x1p-126f, 0.999999f), 5);
  EXPECT_LT(WorstError(Log, std::log, 0.5f, 0.999999f), 5);
  EXPECT_LT(WorstError(Log, std::log, 1.000001f, 1e6f), 5);
  EXPECT_EQ(hn::GetLane(Log(Splat(1))), 0);
  EXPECT_LT(WorstError(Log1p, std::log1p, -0x1p-32f, -1 + 0x1p-24f), 5);
}

// Sampling passes over a token by this bound. It is tightest at the powers of two.
void CheckNoiseBound() {
  std::vector<float> uniforms = Spread(0x1p-32f, 1 - 0x1p-24f);
  for (int power = -32; power < 0; ++power) uniforms.push_back(std::ldexp(1.0f, power));
  for (const float v : uniforms) {
    ASSERT_LT(hn::GetLane(GumbelNoise(Splat(v))), hn::GetLane(MostGumbelNoise(Splat(v)))) << v;
  }
}

void CheckTurns() {
  for (const float angle : Spread(-1e-6f, -2e6f)) {
    const Turn turn = TurnBy(Splat(angle));
    ASSERT_NEAR(hn::GetLane(turn.cosine), std::cos(double{angle}), 0x1p-24) << angle;
    ASSERT_NEAR(hn::GetLane(turn.sine), std::sin(double{angle}), 0x1p-24) << angle;
  }
}

// Ties of both formats have no bits set below the 16th.
void CheckRounding() {
  for (uint32_t high = 0; high < 1 << 17; high += 3) {
    const auto x = std::bit_cast<float>(high << 15);
    ASSERT_EQ(hn::GetLane(BitsOf(RoundBf16(Splat(x)))), std::bit_cast<uint32_t>(RoundToBf16(x)));
    if (std::isnan(x)) continue;
    const Words code = EncodeE4m3(RoundE4m3(Splat(x)));
    ASSERT_EQ(hn::GetLane(code), ToE4m3(x)) << x;
    ASSERT_EQ(hn::GetLane(Decode<Format::kE4m3>(code, 0)), FromE4m3(ToE4m3(x))) << x;
  }
}

void CheckAll() {
  CheckExp();
  CheckLog();
  CheckNoiseBound();
  CheckTurns();
  CheckRounding();
}

}  // namespace
}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#if HWY_ONCE
namespace waybill::cpu {
namespace {

TEST(MathTest, MatchesTheLibraryAndTheScalarRulesOnEveryTarget) {
  const std::pair<int64_t, void (*)()> targets[] = {
      {HWY_AVX3, HWY_CHOOSE_AVX3(CheckAll)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(CheckAll)},
      {HWY_NEON_WITHOUT_AES, HWY_CHOOSE_NEON_WITHOUT_AES(CheckAll)},
  };
  for (const auto& [target, check] : targets) {
    SCOPED_TRACE(hwy::TargetName(target));
    if ((hwy::SupportedTargets() & HWY_TARGETS & target) != 0) check();
  }
}

}  // namespace
}  // namespace waybill::cpu
#endif
