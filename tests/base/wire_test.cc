#include "base/wire.h"

#include <gtest/gtest.h>

namespace waybill {
namespace {

struct Nothing {};

struct Padded {
  uint8_t small = 0;
  uint32_t large = 0;
};

struct Flags {
  bool first = false;
  bool second = false;
};

TEST(WireTest, SendsNoByteThatBelongsToNoField) {
  EXPECT_EQ(wire::Encode(Nothing()), "");
  EXPECT_EQ(wire::Encode(Padded{1, 0x05040302}), "\1\2\3\4\5");
  EXPECT_EQ(wire::Decode<Padded>("\1\2\3\4\5").large, 0x05040302U);
}

TEST(WireTest, RefusesAFlagThatIsNeitherTrueNorFalse) {
  EXPECT_TRUE(wire::Decode<Flags>("\1\1").second);
  EXPECT_THROW(wire::Decode<Flags>("\1\2"), Error);
  EXPECT_THROW(wire::Decode<std::optional<char>>("\2a"), Error);
}

}  // namespace
}  // namespace waybill
