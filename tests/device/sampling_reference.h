// The rules of device/sampling.h in double, by sorting, and a check of an outcome against them.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "sampling_rig.h"

namespace waybill {

constexpr float kForbidden = -std::numeric_limits<float>::infinity();

class SortedSoftmax {
 public:
  // Temperature 0 counts as 1.
  SortedSoftmax(std::vector<float> values, double temperature)
      : values_(std::move(values)),
        order_(values_.size()),
        temperature_(temperature > 0 ? temperature : 1) {
    std::iota(order_.begin(), order_.end(), 0);
    const float* of = values_.data();
    std::stable_sort(order_.data(), order_.data() + order_.size(),
                     [of](TokenId a, TokenId b) { return of[a] > of[b]; });
    cumulative_.push_back(0);
    for (const TokenId token : order_) {
      if (of[token] == kForbidden) break;
      cumulative_.push_back(cumulative_.back() + std::exp(LogMass(token)));
    }
  }

  int kept() const { return static_cast<int>(cumulative_.size()) - 1; }
  TokenId AtPlace(int place) const { return order_[place]; }
  double LogMass(TokenId token) const {
    return (double{values_[token]} - values_[order_[0]]) / temperature_;
  }
  double Logprob(TokenId token) const { return LogMass(token) - std::log(cumulative_.back()); }
  int Rank(TokenId token) const {
    const auto ahead = [&](TokenId other) { return values_[other] > values_[token]; };
    return 1 + std::partition_point(order_.begin(), order_.end(), ahead) - order_.begin();
  }

  // How many tokens the cuts keep, with top_p and log(min_p) loosened by `slack`.
  int CountKept(const Draw& draw, double slack) const {
    if (draw.temperature == 0) return kept();
    int count = draw.top_k > 0 ? WithTies(std::min(draw.top_k, kept())) : kept();
    if (draw.top_p < 1) {
      const double wanted = (draw.top_p + slack) * cumulative_[count];
      const auto start = cumulative_.begin();
      count = WithTies(std::lower_bound(start + 1, start + count, wanted) - start);
    }
    const double least = std::min(0.0, std::log(draw.min_p) - slack);
    while (LogMass(order_[count - 1]) < least) --count;
    return count;
  }

  int WithTies(int count) const {
    while (count < kept() && values_[order_[count]] == values_[order_[count - 1]]) ++count;
    return count;
  }

  void KeepOnly(int count) {
    cumulative_.resize(count + 1);
    std::vector<float> values(values_.size(), kForbidden);
    for (int place = 0; place < count; ++place) values[order_[place]] = values_[order_[place]];
    values_ = std::move(values);
    for (TokenId token = 0; count < std::ssize(order_); ++token) {
      if (values_[token] == kForbidden) order_[count++] = token;
    }
  }

 private:
  std::vector<float> values_;
  std::vector<TokenId> order_;      // By falling value, ties to the lower id.
  std::vector<double> cumulative_;  // The mass of the first i, for each count of kept tokens.
  double temperature_;
};

inline std::vector<float> Edited(std::vector<float> logits, const std::vector<LogitEdit>& edits) {
  for (const LogitEdit& edit : edits) {
    float& z = logits[edit.token];
    z = (z > 0 ? z / edit.penalty : z * edit.penalty) + edit.bias;
  }
  return logits;
}

inline std::string Describe(const DrawRequest& request) {
  const Draw& draw = request.draw;
  return fmt::format(
      "row {}, temperature {}, top_k {}, top_p {}, min_p {}, mode {}, forced {}, key {:#x}, "
      "{} edits, {} tops, {} probes",
      draw.row, draw.temperature, draw.top_k, draw.top_p, draw.min_p, static_cast<int>(draw.mode),
      draw.forced, draw.noise_key, request.edits.size(), request.tops, request.probes.size());
}

// What fp32 may lose in a sum over the vocabulary, or in a score of about 20.
constexpr double kSamplingSlack = 2e-5;

inline testing::AssertionResult IsLogprobOf(const SortedSoftmax& softmax, TokenId token,
                                            float actual) {
  const double expected = softmax.Logprob(token);
  if (actual == static_cast<float>(expected) ||
      (std::isfinite(expected) &&
       std::abs(actual - expected) <= kSamplingSlack + 1e-6 * std::abs(expected))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << fmt::format("token {} has log-probability {}, not {}", token, actual, expected);
}

// Where rounding may move a cut, the outcome decides, and `drawn` is cut likewise.
inline testing::AssertionResult AdoptKeptSet(const Draw& draw, const DrawOutcome& outcome,
                                             SortedSoftmax& drawn) {
  int count = 0;
  for (const uint32_t word : outcome.kept_set) count += std::popcount(word);
  const int fewest = drawn.CountKept(draw, -kSamplingSlack);
  const int most = drawn.CountKept(draw, kSamplingSlack);
  if (count < fewest || count > most || count != drawn.WithTies(count)) {
    return testing::AssertionFailure()
           << fmt::format("it keeps {} tokens, not {} to {} with whole ties", count, fewest, most);
  }
  for (int place = 0; place < count; ++place) {
    if (outcome.Keeps(drawn.AtPlace(place))) continue;
    return testing::AssertionFailure()
           << fmt::format("it cuts token {}, number {} of {}", drawn.AtPlace(place), place, count);
  }
  drawn.KeepOnly(count);
  return testing::AssertionSuccess();
}

inline void CheckToken(const Draw& draw, TokenId token, const SortedSoftmax& drawn) {
  if (draw.forced != kNoToken || draw.temperature == 0) {
    ASSERT_EQ(token, draw.forced != kNoToken ? draw.forced : drawn.AtPlace(0));
    return;
  }
  const auto score = [&](TokenId id) {
    const double v = UnitInterval(RandomWord(draw.noise_key, id));
    return drawn.LogMass(id) - std::log(-std::log1p(-v));
  };
  std::vector<double> scores(drawn.kept());
  for (int place = 0; place < drawn.kept(); ++place) scores[place] = score(drawn.AtPlace(place));
  const auto best = std::max_element(scores.begin(), scores.end());
  ASSERT_GE(score(token), *best - kSamplingSlack)
      << "drew " << token << ", not " << drawn.AtPlace(best - scores.begin());
}

inline void CheckReport(const DrawRequest& request, const DrawOutcome& outcome,
                        const SortedSoftmax& reported) {
  EXPECT_TRUE(IsLogprobOf(reported, outcome.token, outcome.logprob)) << "as the draw's token";
  EXPECT_EQ(outcome.rank, reported.Rank(outcome.token)) << "token " << outcome.token;
  for (int place = 0; place < request.tops; ++place) {
    const auto [token, logprob] = outcome.tops[place];
    ASSERT_EQ(token, reported.AtPlace(place)) << "top " << place << " has " << logprob;
    ASSERT_TRUE(IsLogprobOf(reported, token, logprob)) << "as top " << place;
  }
  for (size_t i = 0; i < request.probes.size(); ++i) {
    ASSERT_TRUE(IsLogprobOf(reported, request.probes[i], outcome.probes[i])) << "as probe " << i;
  }
}

// Requires a request for the kept set, finite logits and a token that is not forbidden.
inline void CheckOutcome(const std::vector<float>& logits, const DrawRequest& request,
                         const DrawOutcome& outcome) {
  const Draw& draw = request.draw;
  SCOPED_TRACE(fmt::format("vocabulary {}, {}", logits.size(), Describe(request)));
  ASSERT_TRUE(outcome.token >= 0 && outcome.token < std::ssize(logits)) << outcome.token;
  SortedSoftmax drawn(Edited(logits, request.edits), draw.temperature);
  ASSERT_TRUE(AdoptKeptSet(draw, outcome, drawn));
  CheckToken(draw, outcome.token, drawn);
  if (draw.mode == LogprobMode::kProcessed) return CheckReport(request, outcome, drawn);
  const double temperature = draw.mode == LogprobMode::kRaw ? 1 : draw.temperature;
  CheckReport(request, outcome, SortedSoftmax(logits, temperature));
}

}  // namespace waybill
