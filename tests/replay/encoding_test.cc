#include "replay/encoding.h"

#include <gmock/gmock.h>

#include <memory>
#include <numeric>
#include <vector>

#include "base/errors.h"

namespace waybill {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using enum TraceEncoding;

// Two layers, of which the first is dense.
std::string Encode(const std::vector<ExpertId>& ids, TraceEncoding encoding, size_t start = 0,
                   int experts = 4) {
  Trace trace(1, 2);
  trace.Append(ids);
  return EncodeTrace(trace, start, {.layers = 2, .moe_layers = {1}, .experts = experts, .top_k = 2},
                     encoding);
}

TEST(EncodingTest, MatchesTheOtherServers) {
  const std::vector<ExpertId> ids = {3, 1, 0, 2};
  EXPECT_EQ(Encode(ids, kSglang), R"("AAAAAAAAAAADAAAAAQAAAAAAAAAAAAAAAAAAAAIAAAA=")");
  EXPECT_EQ(Encode(ids, kPrimeRl),
            R"({"data":"AAADAQAAAAI=","shape":[2,2,2],"start":0,"dtype":"uint8"})");
  EXPECT_EQ(Encode(ids, kFastDeploy), R"("AwAAAAAAAAABAAAAAAAAAAAAAAAAAAAAAgAAAAAAAAA=")");
  // From numpy.save().
  EXPECT_EQ(Encode(ids, kVllm),
            "\"k05VTVBZAQB2AHsnZGVzY3InOiAnfHUxJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBl"
            "JzogKDIsIDIsIDIpLCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg"
            "ICAgICAgICAgICAgIAoAAAMBAAAAAg==\"");
}

TEST(EncodingTest, StartsAtARowOrPastTheLast) {
  const std::vector<ExpertId> ids = {3, 1, 0, 2};
  EXPECT_EQ(Encode(ids, kPrimeRl, 1),
            R"({"data":"AAAAAg==","shape":[1,2,2],"start":1,"dtype":"uint8"})");
  EXPECT_EQ(Encode(ids, kPrimeRl, 3), R"({"data":"","shape":[0,2,2],"start":3,"dtype":"uint8"})");
  EXPECT_EQ(Encode(ids, kSglang, 2), R"("")");
}

TEST(EncodingTest, CarriesTheHighestIdInATypeThatTheModelChooses) {
  struct Case {
    int experts;
    const char *compact, *dtype, *npy_end, *int32, *int64;
  };
  // The ids are experts - 1 and 0. The values are from NumPy.
  for (const Case& each : std::initializer_list<Case>{
           {254, "AAD9AA==", "uint8", "ICAgIAoAAP0A",
            "AAAAAAAAAAD9AAAAAAAAAA==", "/QAAAAAAAAAAAAAAAAAAAA=="},
           {255, "AAD+AA==", "uint8", "ICAgIAoAAP4A",
            "AAAAAAAAAAD+AAAAAAAAAA==", "/gAAAAAAAAAAAAAAAAAAAA=="},
           {256, "AAD/AA==", "uint8", "ICAgIAoAAP8A",
            "AAAAAAAAAAD/AAAAAAAAAA==", "/wAAAAAAAAAAAAAAAAAAAA=="},
           {257, "AAAAAAABAAA=", "uint16",
            "AAAAAAEAAA==", "AAAAAAAAAAAAAQAAAAAAAA==", "AAEAAAAAAAAAAAAAAAAAAA=="},
           {512, "AAAAAP8BAAA=", "uint16",
            "AAAA/wEAAA==", "AAAAAAAAAAD/AQAAAAAAAA==", "/wEAAAAAAAAAAAAAAAAAAA=="},
       }) {
    SCOPED_TRACE(each.experts);
    const std::vector<ExpertId> ids = {static_cast<ExpertId>(each.experts - 1), 0};
    const auto encode = [&](TraceEncoding form) { return Encode(ids, form, 0, each.experts); };
    EXPECT_THAT(encode(kPrimeRl), HasSubstr(each.compact));
    EXPECT_THAT(Encode({1, 0}, kPrimeRl, 0, each.experts), HasSubstr(each.dtype));
    EXPECT_THAT(encode(kVllm), testing::EndsWith(each.npy_end + std::string("\"")));
    EXPECT_THAT(encode(kSglang), HasSubstr(each.int32));
    EXPECT_THAT(encode(kFastDeploy), HasSubstr(each.int64));
  }
}

TEST(EncodingTest, RefusesDuplicateAndFillerIds) {
  for (const TraceEncoding encoding : {kSglang, kVllm, kPrimeRl, kFastDeploy}) {
    for (const ExpertId second : {0, 4, 65535}) {
      const auto encode = [&] { return Encode({3, 1, 0, second}, encoding); };
      EXPECT_THAT(encode, ThrowsMessage<Error>(HasSubstr("token 1 has experts")));
    }
  }
}

// The rows before the start are faulty, so to read them would be to throw.
TEST(EncodingTest, ReadsOnlyTheRowsAskedForEvenPastTwoBillionIds) {
  constexpr size_t kTopK = 1024;
  std::vector<ExpertId> row(kTopK);
  std::iota(row.begin(), row.end(), 0);
  Trace alone(1, kTopK);
  alone.Append(row);
  Trace trace(1, kTopK);
  const auto zeros = std::make_shared<const RouteBlock>(std::vector<ExpertId>(kPageTokens * kTopK));
  while (trace.rows() * kTopK <= size_t{1} << 32) trace.Share(zeros);
  const size_t start = trace.rows();
  trace.Append(row);
  const RoutingShape shape{.layers = 1, .moe_layers = {0}, .experts = kTopK, .top_k = kTopK};
  EXPECT_EQ(EncodeTrace(trace, start, shape, kSglang), EncodeTrace(alone, 0, shape, kSglang));
}

}  // namespace
}  // namespace waybill
