#include "quant/reference.h"

#include <gmock/gmock.h>

#include <bit>
#include <numeric>

#include "quant/rounding.h"

namespace waybill::reference {
namespace {

using testing::Each;
using testing::ElementsAre;

uint32_t Bits(float x) { return std::bit_cast<uint32_t>(x); }

// 256 values of the form ((factor * k * k mod modulus) - modulus / 2) / divisor.
std::vector<float> Residues(int factor, int modulus, float divisor) {
  std::vector<float> values(256);
  for (int k = 0; k < 256; ++k) {
    const int centred = factor * k * k % modulus - modulus / 2;
    values[k] = static_cast<float>(centred) / divisor;
  }
  return values;
}

TEST(RoundingTest, E4m3RoundsToEvenAndSaturates) {
  std::vector<int> codes;
  for (const float x : {-0.0f, 0x1p-10f, 1.5f * 0x1p-10f, 3 * 0x1p-10f, 7.5f * 0x1p-9f, 1.0625f,
                        1.1875f, 432.0f, 465.0f, -1e9f}) {
    codes.push_back(ToE4m3(x));
  }
  EXPECT_THAT(codes, ElementsAre(0x80, 0x00, 0x01, 0x02, 0x08, 0x38, 0x3a, 0x7e, 0x7e, 0xfe));
}

TEST(RoundingTest, EveryE4m3NumberSurvivesARoundTrip) {
  for (int code = 0; code < 0xff; ++code) EXPECT_EQ(ToE4m3(FromE4m3(code)), code);
}

TEST(ReferenceTest, Int4WeightsMatchTheTestVector) {
  const Quantized w =
      QuantizeWeights(Residues(37, 101, 64), 256, ParseQuantization("w4afp8").experts);
  EXPECT_THAT(std::span(w.codes).first(8), ElementsAre(1, 0, 1, -1, -2, -8, 1, -8));
  EXPECT_EQ(std::reduce(w.codes.begin(), w.codes.begin() + 128), -61);
  EXPECT_EQ(std::reduce(w.codes.begin() + 128, w.codes.end()), -55);
  EXPECT_EQ(Bits(w.scales[0]), 0x3c57e778);
  EXPECT_EQ(Bits(w.scales[1]), 0x3c516d4f);
}

TEST(ReferenceTest, OneOutputMatchesTheTestVectors) {
  struct Case {
    const char* name;
    int group_size;
    std::array<uint8_t, 4> codes;
    std::array<uint32_t, 2> scales;
    uint32_t output;
  };
  for (const Case& c :
       {Case{"w4afp8", -1, {0xe2, 0xd6, 0xe7, 0x61}, {0x3e44db6e, 0x3e44db6e}, 0x41fe51e3},
        Case{"w4afp8", 128, {0xe3, 0xd8, 0xe9, 0x63}, {0x3e26924a, 0x3e44db6e}, 0x42004b7c},
        Case{"w4a8", 128, {0xf3, 0xfb, 0xeb, 0x0c}, {0x3f12e5cc, 0x3f2d9b36}, 0x41fa0b0e}}) {
    SCOPED_TRACE(testing::Message() << c.name << " " << c.group_size);
    const Scheme scheme = ParseQuantization(c.name, c.group_size).experts;
    const Quantized x = QuantizeRows(Residues(29, 53, 8), 256, scheme);
    for (int k = 0; k < 4; ++k) {
      EXPECT_EQ(x.codes[k], scheme.activation == Element::kE4m3 ? FromE4m3(c.codes[k])
                                                                : static_cast<int8_t>(c.codes[k]));
    }
    EXPECT_EQ(Bits(x.scales[0]), c.scales[0]);
    EXPECT_EQ(Bits(x.scales[1]), c.scales[1]);
    const Quantized w = QuantizeWeights(Residues(37, 101, 64), 256, scheme);
    EXPECT_EQ(Bits(Dot(w, 0, x, 0, scheme)), c.output);
  }
}

TEST(ReferenceTest, ZerosGiveExactZeros) {
  const std::vector<float> zeros(200);
  for (const char* name : {"w4afp8", "block_wise_fp8", "wfp8afp8", "w4a8", "w8a8", "wint4"}) {
    const Scheme scheme = ParseQuantization(name).experts;
    const Quantized w = QuantizeWeights(zeros, 200, scheme);
    EXPECT_THAT(w.codes, Each(0)) << name;
    EXPECT_EQ(Dot(w, 0, QuantizeRows(zeros, 200, scheme), 0, scheme), 0) << name;
  }
}

TEST(ReferenceTest, ABlockScaleCovers128RowsOfOneGroup) {
  std::vector<float> weights(Product(129, 256), 1.0f);
  weights[Product(127, 256)] = 448;
  const Quantized w = QuantizeWeights(weights, 256, ParseQuantization("block_wise_fp8").dense);
  EXPECT_FLOAT_EQ(w.scales[0], 1);
  EXPECT_FLOAT_EQ(w.scales[1], 1.0f / 448);
  EXPECT_FLOAT_EQ(w.scales[Product(128, 2)], 1.0f / 448);
}

}  // namespace
}  // namespace waybill::reference
