#include "replay/trace.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <numeric>

#include "base/errors.h"

namespace waybill {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr size_t kRowIds = 6;

std::vector<ExpertId> CountingRows(size_t rows) {
  std::vector<ExpertId> ids(rows * kRowIds);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

RC_GTEST_PROP(TraceTest, HoldsWhatWasAppendedHoweverItWasCut, ()) {
  const size_t rows = *rc::gen::inRange(0, 4 * kPageTokens);
  const std::vector<ExpertId> ids = CountingRows(rows);
  Trace trace(3, 2);
  for (size_t done = 0; done < rows;) {
    const size_t count = *rc::gen::inRange<size_t>(1, rows - done + 1);
    trace.Reserve(*rc::gen::inRange<size_t>(0, rows + 1));
    trace.Append(std::span(ids).subspan(done * kRowIds, count * kRowIds));
    done += count;
    RC_ASSERT(trace.rows() == done);
  }
  RC_ASSERT(trace.Flatten() == ids);
  for (size_t row = 0; row < rows; ++row) RC_ASSERT(trace.Row(row)[5] == row * kRowIds + 5);
}

RC_GTEST_PROP(TraceTest, GivesUpAnyPrefix, ()) {
  const size_t rows = *rc::gen::inRange(0, 3 * kPageTokens + 1);
  const size_t kept = *rc::gen::element(rows, rows / kPageTokens * kPageTokens, rows / 2);
  Trace trace(3, 2);
  trace.Append(CountingRows(rows));
  RC_ASSERT(std::move(trace).TakePrefix(kept).Flatten() == CountingRows(kept));
}

TEST(TraceTest, SharesWholePagesAndNothingThatCanChange) {
  Trace first(3, 2);
  first.Append(CountingRows(kPageTokens + 1));
  Trace second(3, 2);
  second.Share(first.blocks()[0]);
  EXPECT_EQ(second.Row(0).data(), first.Row(0).data());
  EXPECT_NE(second, first);
  second.Append(first.Row(kPageTokens));
  EXPECT_EQ(second, first);

  Trace copy = first;
  copy.Append(CountingRows(kPageTokens));
  EXPECT_EQ(copy.blocks()[0], first.blocks()[0]);
  EXPECT_EQ(first.Flatten(), CountingRows(kPageTokens + 1));
}

TEST(TraceTest, OfADenseModelHasNoRows) {
  Trace trace;
  trace.Append({});
  trace.Share(std::make_shared<RouteBlock>());
  EXPECT_EQ(trace.rows(), 0);
  EXPECT_THROW(Trace(0, 2), std::invalid_argument);
}

TEST(CheckRoutesTest, NamesTheCellWithARepeatedOrUnknownExpert) {
  const auto check = [](const std::vector<ExpertId>& ids) {
    Trace trace(2, 2);
    trace.Append(ids);
    CheckRoutes(trace, 4);
  };
  EXPECT_NO_THROW(check({0, 1, 1, 0, 0, 1, 3, 2}));
  EXPECT_THAT([&] { check({0, 1, 1, 0, 0, 0, 3, 2}); },
              ThrowsMessage<Error>(HasSubstr("token 1 has experts [0, 0] in MoE layer 0")));
  EXPECT_THAT([&] { check({0, 1, 1, 4}); },
              ThrowsMessage<Error>(HasSubstr("token 0 has experts [1, 4] in MoE layer 1")));
}

}  // namespace
}  // namespace waybill
