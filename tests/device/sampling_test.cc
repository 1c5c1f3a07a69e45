#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <set>
#include <vector>

#include "sampling_reference.h"
#include "sampling_rig.h"
#include "support/backends.h"

namespace waybill {
namespace {

using Rows = std::vector<std::vector<float>>;
using Requests = std::vector<DrawRequest>;

enum Row : uint8_t { kBroad, kPeaked, kCoarse, kFlat, kNegative, kRowCount };

constexpr std::array kModes = {LogprobMode::kRaw, LogprobMode::kTempered, LogprobMode::kProcessed};

// Values lie on a grid, so that two of them tie or differ by far more than a rounding error.
Rows MakeRows(int vocabulary) {
  std::mt19937 random(vocabulary);
  std::normal_distribution<float> normal;
  const auto on_grid = [](float x) { return std::round(x * 2048) / 2048; };
  Rows rows(kRowCount, std::vector<float>(vocabulary));
  for (int token = 0; token < vocabulary; ++token) {
    const float x = normal(random);
    rows[kBroad][token] = on_grid(5 * x);
    rows[kPeaked][token] = on_grid(6 * x + (random() % vocabulary < 6 ? 60.0f : 0.0f));
    rows[kCoarse][token] = 3 * std::round(x);
    rows[kNegative][token] = on_grid(-300 - 4 * x);  // Lower than any padding of zeros.
  }
  rows[kBroad].back() = 21;
  return rows;
}

class RequestMaker {
 public:
  explicit RequestMaker(int vocabulary) : vocabulary_(vocabulary), random_(vocabulary) {}

  Requests Make(int count) {
    Requests requests(count);
    for (DrawRequest& request : requests) request = MakeOne();
    return requests;
  }

 private:
  template <class T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  TokenId AnyToken() { return static_cast<TokenId>(random_() % vocabulary_); }

  DrawRequest MakeOne() {
    DrawRequest request = {
        .draw = {.row = static_cast<int>(random_() % kRowCount),
                 .forced = OneOf({kNoToken, kNoToken, kNoToken, AnyToken()}),
                 .noise_key = random_(),
                 .temperature = OneOf({0.0f, 0.3f, 0.7f, 1.0f, 1.0f, 2.5f}),
                 .top_k = OneOf({0, 0, 0, 1, 7, 40, vocabulary_ / 2, vocabulary_ + 1}),
                 .top_p = OneOf({1.0f, 1.0f, 0.1f, 0.7f, 0.95f, 0.999f}),
                 .min_p = OneOf({0.0f, 0.0f, 0.0f, 0.001f, 0.1f, 1.0f}),
                 .mode = kModes[random_() % kModes.size()]},
        .tops = std::min(vocabulary_, OneOf({0, 0, 1, 5, 20, kMaxTops})),
        .probes = {0, AnyToken(), AnyToken(), vocabulary_ - 1},
        .kept_set = true};
    std::set<TokenId> edited;
    for (int i = OneOf({0, 0, 3, 20}); i > 0; --i) edited.insert(AnyToken());
    if (!edited.empty()) edited.insert(request.probes.begin() + 2, request.probes.end());
    for (const TokenId token : edited) {
      request.edits.push_back(
          {token, OneOf({1.0f, 1.31f, 0.77f}), OneOf({0.0f, -1.7183f, 6.2832f, kForbidden})});
    }
    return request;
  }

  int vocabulary_;
  std::mt19937_64 random_;
};

std::vector<DrawOutcome> RunAndCheck(SamplingRig& rig, Requests requests) {
  for (DrawRequest& request : requests) request.kept_set = true;
  std::vector<DrawOutcome> outcomes = rig.Run(requests);
  int failures = 0;
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (size_t i = 0; i < requests.size() && failures < 12; ++i) {
    SCOPED_TRACE(fmt::format("draw {} of {}", i, requests.size()));
    CheckOutcome(rig.logits(requests[i].draw.row), requests[i], outcomes[i]);
    failures = result.total_part_count();  // A dozen show the pattern; hundreds would bury it.
  }
  return outcomes;
}

void ExpectSameBits(const DrawOutcome& actual, const DrawOutcome& expected) {
  EXPECT_EQ(actual.token, expected.token);
  EXPECT_EQ(std::bit_cast<uint32_t>(actual.logprob), std::bit_cast<uint32_t>(expected.logprob));
  EXPECT_EQ(actual.rank, expected.rank);
  EXPECT_TRUE(actual.tops == expected.tops);
  EXPECT_EQ(actual.probes, expected.probes);
  EXPECT_TRUE(actual.kept_set == expected.kept_set);
}

class SamplingTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, SamplingTest, EachBackend(), BackendName());

// The simplest draws come first, so that the first failure names the rule that is broken.
TEST_P(SamplingTest, FollowsEachRuleAlone) {
  for (const int vocabulary : {50, 1000, 103424}) {
    SamplingRig rig(device(), MakeRows(vocabulary));
    const TokenId last = vocabulary - 1;
    const int most_tops = std::min(vocabulary, kMaxTops);
    constexpr auto kProcessed = LogprobMode::kProcessed;
    RunAndCheck(rig,
                {{},
                 {.draw = {.row = kNegative}},
                 {.draw = {.row = kCoarse}},
                 {.draw = {.forced = 17}},
                 {.draw = {.noise_key = 1, .temperature = 1}},
                 {.draw = {.row = kFlat, .noise_key = 2, .temperature = 1}},
                 {.draw = {.noise_key = 3, .temperature = 0.6f, .mode = LogprobMode::kTempered}},
                 {.probes = {last, 0, vocabulary / 2, 0}},
                 {.draw = {.temperature = 1, .top_k = 20, .mode = kProcessed}},
                 {.draw = {.row = kCoarse, .temperature = 1, .top_k = 9, .mode = kProcessed}},
                 {.draw = {.temperature = 1, .top_p = 0.9f, .mode = kProcessed}},
                 {.draw = {.row = kFlat, .temperature = 1, .top_p = 0.5f, .mode = kProcessed}},
                 {.draw = {.temperature = 1, .min_p = 0.02f, .mode = kProcessed}},
                 {.draw = {.top_k = 1, .top_p = 0.1f, .min_p = 1, .mode = kProcessed}},
                 {.edits = {{.token = last, .bias = kForbidden}}, .probes = {last}},
                 {.draw = {.mode = kProcessed}, .edits = {{last, 2.3f, 0.1f}}, .probes = {last}},
                 {.tops = 5},
                 {.tops = most_tops},
                 {.draw = {.row = kFlat}, .tops = most_tops},
                 {.draw = {.temperature = 1, .top_k = 1, .mode = kProcessed}, .tops = 5}});
  }
}

TEST_P(SamplingTest, FollowsTheRulesTogether) {
  for (const auto& [vocabulary, draws] : {std::pair{50, 256}, {1000, 200}, {49155, 24}}) {
    SamplingRig rig(device(), MakeRows(vocabulary));
    RunAndCheck(rig, RequestMaker(vocabulary).Make(draws));
  }
}

TEST_P(SamplingTest, TakesTheLargestVocabularies) {
  SamplingRig rig(device(), MakeRows(262144));
  RunAndCheck(rig, {{.draw = {.noise_key = 1,
                              .temperature = 0.8f,
                              .top_k = 5000,
                              .top_p = 0.9f,
                              .mode = LogprobMode::kProcessed},
                     .tops = 20}});
}

TEST_P(SamplingTest, EditsMoreTokensThanABlockHasThreads) {
  SamplingRig rig(device(), MakeRows(3001));
  DrawRequest request = {.draw = {.noise_key = 1, .temperature = 1}};
  for (TokenId token = 0; token < rig.vocabulary(); ++token) {
    request.probes.push_back(token);
    if (token != 2900) request.edits.push_back({.token = token, .bias = kForbidden});
  }
  DrawRequest processed = request;
  processed.draw.mode = LogprobMode::kProcessed;
  for (const DrawOutcome& outcome : RunAndCheck(rig, {request, processed})) {
    EXPECT_EQ(outcome.token, 2900);
  }
}

TEST_P(SamplingTest, ExtremeSettingsGiveTheGreedyToken) {
  std::vector<float> row = MakeRows(1000)[kBroad];
  row[3] = -9e37f;
  SamplingRig rig(device(), {row});
  Requests requests;
  for (const LogprobMode mode : kModes) {
    for (uint64_t key = 0; key < 8; ++key) {
      requests.push_back({.draw = {.noise_key = key, .temperature = 1e-30f, .mode = mode}});
      requests.push_back({.draw = {.noise_key = key, .temperature = 1e-44f, .mode = mode}});
      requests.push_back(
          {.draw = {.noise_key = key, .temperature = 9, .top_p = 1e-9f, .mode = mode}});
    }
  }
  const std::vector<DrawOutcome> outcomes = rig.Run(requests);
  const SortedSoftmax raw(rig.logits(0), 1);
  for (size_t i = 0; i < requests.size(); ++i) {
    SCOPED_TRACE(Describe(requests[i]));
    const Draw& draw = requests[i].draw;
    ASSERT_EQ(outcomes[i].token, raw.AtPlace(0));
    EXPECT_EQ(outcomes[i].rank, 1);
    if (draw.mode == LogprobMode::kProcessed) {
      EXPECT_EQ(outcomes[i].logprob, 0);
    } else {
      const SortedSoftmax tempered(rig.logits(0), draw.temperature);
      EXPECT_TRUE(IsLogprobOf(draw.mode == LogprobMode::kRaw ? raw : tempered, outcomes[i].token,
                              outcomes[i].logprob));
    }
  }
}

TEST_P(SamplingTest, APenaltyThatOverflowsSaturates) {
  std::vector<float> row(50);
  row[8] = row[9] = 30;
  SamplingRig rig(device(), {row});
  const DrawOutcome outcome = rig.Run({{.draw = {.temperature = 1, .mode = LogprobMode::kProcessed},
                                        .edits = {{8, 1e-38f, kForbidden}, {9, 1e-38f, 100}}}})[0];
  EXPECT_EQ(outcome.token, 9);
  EXPECT_EQ(outcome.logprob, 0);
}

TEST_P(SamplingTest, TheMostAndTheLeastNoiseNeverPickATokenWithoutAChance) {
  constexpr TokenId kLikely = 7;
  constexpr TokenId kRare = 900;
  constexpr uint64_t kMostForRare = kRare;
  constexpr uint64_t kLeastForLikely = uint64_t{0x331da083} << 32 | kLikely;
  static_assert(RandomWord(kMostForRare, kRare) == 0);
  static_assert(RandomWord(kLeastForLikely, kLikely) == 0xffffffff);
  std::vector<float> row(1000, -300);
  row[kLikely] = 0;
  row[kRare] = -45;  // A logit of -15, which the most noise overcomes.
  SamplingRig rig(device(), {row});
  const Draw lucky = {.noise_key = kMostForRare, .temperature = 1};
  const std::vector<DrawOutcome> outcomes =
      RunAndCheck(rig, {{.draw = lucky},
                        {.draw = lucky, .edits = {{.token = kRare, .bias = kForbidden}}},
                        {.draw = {.noise_key = kMostForRare, .temperature = 1, .top_k = 1}},
                        {.draw = {.noise_key = kLeastForLikely, .temperature = 1, .top_k = 1}}});
  EXPECT_EQ(outcomes[0].token, kRare);
  for (size_t i = 1; i < outcomes.size(); ++i) EXPECT_EQ(outcomes[i].token, kLikely) << i;
}

TEST_P(SamplingTest, DrawsTokensAsOftenAsTheirProbabilitySays) {
  constexpr int kSteps = 40;
  constexpr int kDraws = kSteps * SamplingRig::kMaxDraws;
  SamplingRig rig(device(), MakeRows(50));
  for (const Draw& draw : {Draw{.temperature = 2}, Draw{.temperature = 3, .top_p = 0.8f}}) {
    std::vector<int> counts(rig.vocabulary());
    Requests requests(SamplingRig::kMaxDraws, {.draw = draw});
    for (int position = 0; position < kSteps; ++position) {
      for (int i = 0; i < SamplingRig::kMaxDraws; ++i) {
        requests[i].draw.noise_key = NoiseKey(/*seed=*/5, i, position);
      }
      for (const DrawOutcome& outcome : rig.Run(requests)) ++counts.at(outcome.token);
    }
    SortedSoftmax softmax(rig.logits(0), draw.temperature);
    softmax.KeepOnly(softmax.CountKept(draw, 0));
    double chi_square = 0;
    for (TokenId token = 0; token < rig.vocabulary(); ++token) {
      const double expected = kDraws * std::exp(softmax.Logprob(token));
      // A cut token that is drawn makes the sum infinite.
      if (counts[token] != expected) chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    const int freedom = softmax.kept() - 1;
    EXPECT_LT(chi_square, freedom + 4 * std::sqrt(2.0 * freedom)) << "top_p " << draw.top_p;
  }
}

TEST_P(SamplingTest, LogitsThatAreNotFiniteFailOnlyTheirDraw) {
  constexpr int kVocabulary = 1001;
  const std::vector<float> good = MakeRows(kVocabulary)[kBroad];
  Rows rows = {good, good, good, {}};
  rows[1].back() = 3e38f;
  rows[2][500] = -3e38f;
  SamplingRig rig(device(), rows);
  ASSERT_EQ(rig.logits(1).back(), -kForbidden);
  ASSERT_EQ(rig.logits(2)[500], kForbidden);
  ASSERT_TRUE(std::isnan(rig.logits(3)[0]));

  Requests requests = RequestMaker(kVocabulary).Make(64);
  for (size_t i = 0; i < requests.size(); ++i) requests[i].draw.row = static_cast<int>(i % 4);
  DrawRequest& all_forbidden = requests.emplace_back(DrawRequest{.draw = {.temperature = 1}});
  for (TokenId token = 0; token < kVocabulary; ++token) {
    all_forbidden.edits.push_back({.token = token, .bias = kForbidden});
  }
  const std::vector<DrawOutcome> outcomes = rig.Run(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    if (requests[i].draw.row == 0 && &requests[i] != &all_forbidden) {
      CheckOutcome(rig.logits(0), requests[i], outcomes[i]);
    } else {
      EXPECT_EQ(outcomes[i].token, kNoToken) << Describe(requests[i]);
    }
  }
}

TEST_P(SamplingTest, LeavesTheLogitsAsTheyWere) {
  SamplingRig rig(device(), MakeRows(1000));
  const Requests requests = RequestMaker(1000).Make(16);
  rig.Run(requests);
  std::vector<float> expected;
  for (const DrawRequest& request : requests) {
    const std::vector<float>& row = rig.logits(request.draw.row);
    expected.insert(expected.end(), row.begin(), row.end());
  }
  EXPECT_TRUE(rig.ReadLastLogits() == expected);
}

TEST_P(SamplingTest, ADrawHasTheSameBitsInAnyBatch) {
  SamplingRig rig(device(), MakeRows(20011));
  const Requests requests = RequestMaker(rig.vocabulary()).Make(SamplingRig::kMaxDraws);
  const std::vector<DrawOutcome> together = rig.Run(requests);
  int end = SamplingRig::kMaxDraws;
  for (const int count : {1, 2, 3, 8, 17, 33, 64, 65}) {
    const auto reversed = std::make_reverse_iterator(requests.begin() + end);
    const std::vector<DrawOutcome> apart = rig.Run({reversed, reversed + count});
    for (int i = 0; i < count && !HasFailure(); ++i) {
      SCOPED_TRACE(fmt::format("draw {} of {}: {}", i, count, Describe(reversed[i])));
      ExpectSameBits(apart[i], together[end - 1 - i]);
    }
    end -= count;
  }
}

TEST_P(SamplingTest, WhatADrawReportsChangesNeitherItsTokenNorItsBits) {
  SamplingRig rig(device(), MakeRows(5003));
  Requests requests = RequestMaker(rig.vocabulary()).Make(64);
  const std::vector<DrawOutcome> full = rig.Run(requests);
  for (const LogprobMode mode : kModes) {
    Requests bare;
    for (const DrawRequest& request : requests) {
      bare.push_back({.draw = request.draw, .edits = request.edits});
      bare.back().draw.mode = mode;
    }
    const std::vector<DrawOutcome> outcomes = rig.Run(bare);
    for (size_t i = 0; i < requests.size(); ++i) {
      SCOPED_TRACE(Describe(bare[i]));
      ASSERT_EQ(outcomes[i].token, full[i].token);
      if (mode == requests[i].draw.mode) {
        ASSERT_EQ(outcomes[i].logprob, full[i].logprob);
      }
    }
  }
}

TEST_P(SamplingTest, ATokenHasOneLogprobHoweverItIsAskedFor) {
  SamplingRig rig(device(), MakeRows(1000));
  Requests requests = RequestMaker(rig.vocabulary()).Make(64);
  const std::vector<DrawOutcome> drawn = rig.Run(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i].draw.forced = drawn[i].token;
    requests[i].probes = {drawn[i].token};
    requests[i].tops = rig.vocabulary();
  }
  const std::vector<DrawOutcome> scored = rig.Run(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    SCOPED_TRACE(Describe(requests[i]));
    ASSERT_EQ(scored[i].logprob, drawn[i].logprob);
    ASSERT_EQ(scored[i].probes[0], drawn[i].logprob);
    const TokenLogprob top = {drawn[i].token, drawn[i].logprob};
    ASSERT_EQ(std::count(scored[i].tops.begin(), scored[i].tops.end(), top), 1);
  }
}

}  // namespace
}  // namespace waybill
