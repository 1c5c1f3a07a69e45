#include "base/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace waybill {
namespace {

TEST(DTypeTest, Bf16RoundsTiesToEvenAndKeepsSubnormalsAndNan) {
  EXPECT_EQ(RoundToBf16(257), 256);
  EXPECT_EQ(RoundToBf16(259), 260);
  EXPECT_EQ(RoundToBf16(0x1p-133f), 0x1p-133f);
  EXPECT_TRUE(std::isnan(RoundToBf16(std::bit_cast<float>(0x7f800001))));
}

TEST(DTypeTest, EveryHalfConvertsAsTheCompilerConvertsIt) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const auto expected = static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
    const float actual = HalfToFloat(bits);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual) : actual == expected) << bits;
    ASSERT_EQ(std::signbit(actual), std::signbit(expected)) << bits;
  }
}

}  // namespace
}  // namespace waybill
