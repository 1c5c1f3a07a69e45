#include "quant/scheme.h"

#include <gmock/gmock.h>

#include "base/errors.h"

namespace waybill {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SchemeTest, TheGroupSizeMovesOnlyTheExpertsSpan) {
  EXPECT_EQ(ParseQuantization("w4afp8").experts.activation_span, Span::kRow);
  EXPECT_EQ(ParseQuantization("w4afp8", 128).experts.activation_span, Span::kGroup);
  EXPECT_EQ(ParseQuantization("w4afp8", -1).dense, ParseQuantization("block_wise_fp8").dense);
}

TEST(SchemeTest, MixQuantTakesOneEntryForEachClass) {
  const Quantization mixed = ParseQuantization(
      R"({"quantization": "mix_quant", "moe_quant_type": "w4a8", "dense_quant_type": "wint8"})");
  EXPECT_EQ(mixed.experts, ParseQuantization("w4a8").experts);
  EXPECT_EQ(mixed.dense, ParseQuantization("wint8").dense);
}

TEST(SchemeTest, RefusalsNameTheValueAndTheChoices) {
  for (const char* name : {"wint2", "mxfp4", "modelopt_fp4"}) {
    EXPECT_THAT([&] { ParseQuantization(name); },
                ThrowsMessage<ConfigError>(AllOf(HasSubstr(name), HasSubstr("w4afp8"))));
  }
  EXPECT_THAT([] { ParseQuantization("{oops"); }, ThrowsMessage<ConfigError>(HasSubstr("JSON")));
  EXPECT_THAT([] { ParseQuantization("w4afp8", 64); },
              ThrowsMessage<ConfigError>(HasSubstr("--quant-group-size is 64")));
  EXPECT_THAT([] { ParseQuantization("", 128); },
              ThrowsMessage<ConfigError>(HasSubstr("does not quantize activations")));
}

}  // namespace
}  // namespace waybill
