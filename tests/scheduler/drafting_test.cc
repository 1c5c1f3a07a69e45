// Drafts in the scheduler: what becomes of them, where n-grams find them, and how many a step gets.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "base/hash.h"
#include "harness.h"
#include "scheduler/draft_controller.h"
#include "scheduler/ngram_index.h"

namespace waybill {
namespace {

SpeculationOptions Mtp(int drafts) {
  return {.drafts = drafts, .model_drafts = drafts, .adaptive = false};
}

TEST(SpeculationTest, RightDraftsSaveStepsAndWrongOnesChangeNothing) {
  for (const auto& [right_percent, steps] : {std::pair(100, 21), {0, 81}}) {
    Harness harness({.speculation = Mtp(3), .right_percent = right_percent});
    const Request request = FakeRequest(60, 81);
    const Update& result = harness.Run(request);
    EXPECT_TRUE(IsRight(result, request));
    EXPECT_EQ(harness.steps(), steps);
    EXPECT_EQ(result.drafts.accepted, 81 - steps);
    EXPECT_EQ(harness.rows(), 60 + (steps - 1) + harness.stats().drafts.proposed);
  }
}

TEST(SpeculationTest, EveryEndingCutsAnAcceptedRunAtEveryPlace) {
  const Request endless = FakeRequest(50, 100);
  const std::vector<ScoredToken> tokens = Harness().Run(endless).tokens;
  for (int last = 1; last < 14; ++last) {
    std::vector<Request> requests(4, endless);
    requests[0].stop.token_ids = {tokens[last].token};
    requests[1].stop.strings = {"><" + std::to_string(tokens[last].token)};
    requests[2].stop = {.max_tokens = last + 2, .token_ids = {tokens[last].token}};
    requests[3] = FakeRequest(kPageTokens - last, 100);  // Meets the context's end.
    for (const Request& request : requests) {
      const Update expected = Harness({.pages = 1}).Run(request);
      Harness harness({.pages = 1, .speculation = Mtp(5)});
      const Update& result = harness.Run(request);
      EXPECT_EQ(result.finish, expected.finish);
      EXPECT_EQ(result.tokens, expected.tokens);
      EXPECT_EQ(result.trace, expected.trace);
      EXPECT_TRUE(expected.tokens.size() < 5 || result.drafts.accepted >= 3);
    }
  }
}

TEST(SpeculationTest, AHitOrAForkAtAPagesEndRunsOneMoreRow) {
  Harness harness({.speculation = Mtp(1)});
  harness.Run(FakeRequest(200, 1));
  Request parted = FakeRequest(129, 1);
  parted.prompt.back() = (parted.prompt.back() + 1) % FakeModel::kVocabulary;
  parted.n = 3;
  EXPECT_EQ(harness.Run(parted).cached_tokens, 128);
  EXPECT_EQ(harness.rows(), 200 + 3 * 2);
}

TEST(SpeculationTest, APromptThatFillsTheContextIsScored) {
  Request request = FakeRequest(2 * kPageTokens, 0);
  request.n = 2;
  request.logprobs.prompt_start = 0;
  EXPECT_TRUE(IsRight(Harness({.pages = 2, .speculation = Mtp(2)}).Run(request), request));
}

TEST(SpeculationTest, ABadDrawCountsOnlyIfItIsReached) {
  for (const auto& [right_percent, reason] :
       {std::pair(0, FinishReason::kLength), {100, FinishReason::kError}}) {
    Harness harness({.speculation = Mtp(2), .right_percent = right_percent});
    const RequestId id = harness.Submit(FakeRequest(5, 9));
    harness.RunStep();
    harness.RunStep(/*spoiled_draw=*/1);
    harness.RunToEnd();
    EXPECT_EQ(harness.Result(id).finish->reason, reason);
  }
}

TEST(SpeculationTest, DraftsTakeNoOtherSequencesRow) {
  Harness harness({.rows = 9, .draws = 9, .speculation = Mtp(5)});
  for (int i = 0; i < 4; ++i) harness.Submit(FakeRequest(2, 50, i));
  harness.RunStep();
  EXPECT_EQ(harness.RunStep().ranges.size(), 4);
  EXPECT_EQ(harness.stats().drafts.accepted, 4);
}

TEST(SpeculationTest, NgramsGoOnFromTheDraftLayersDraft) {
  Harness harness(
      {.speculation = {.drafts = 3, .model_drafts = 1, .min_ngram = 1, .adaptive = false}});
  // Every token is followed by the next id here, whichever the draft layer proposes.
  Request request = FakeRequest(FakeModel::kVocabulary + 2, 9);
  for (int i = 0; TokenId& token : request.prompt) token = i++ % FakeModel::kVocabulary;
  const std::vector<ScoredToken> output = Harness().Run(request).tokens;
  harness.Submit(request);
  harness.RunStep();
  const TokenId draft = output[1].token;
  EXPECT_EQ(harness.RunStep().tokens,
            (std::vector{output[0].token, draft, (draft + 1) % FakeModel::kVocabulary,
                         (draft + 2) % FakeModel::kVocabulary}));
}

TEST(SpeculationTest, TheCountFollowsAcceptance) {
  for (int right_percent : {0, 100}) {
    Harness harness(
        {.speculation = {.drafts = 3, .model_drafts = 3}, .right_percent = right_percent});
    const DraftCounts counts = harness.Run(FakeRequest(5, 600)).drafts;
    const double drafts_a_step = static_cast<double>(counts.proposed) / counts.steps;
    EXPECT_NEAR(drafts_a_step, right_percent == 0 ? 0 : 3, 0.5);
  }
}

RC_GTEST_PROP(SpeculationTest, EditsForDraftsAreThoseThatAcceptingThemWouldGive, ()) {
  Request given{.prompt = {0, 1, 3}};
  given.sampling = {.repetition_penalty = OneIn(2) ? 1.5f : 1,
                    .presence_penalty = OneIn(2) ? 0.3f : 0,
                    .frequency_penalty = OneIn(2) ? 0.7f : 0,
                    .logit_bias = {{2, 0.1f}}};
  given.stop = {.min_tokens = Between(0, 6), .token_ids = {1, 2}};
  const CheckedRequest request = CheckRequest(given, {.vocabulary = 40, .context = 64}, 0);
  LogitEdits before(request);
  for (int i = Between(0, 4); i > 0; --i) before.Add(Between(0, 5));
  LogitEdits after = before;
  std::vector<TokenId> drafts(Between(0, kMaxDrafts));
  for (TokenId& draft : drafts) after.Add(draft = Between(0, 5));
  std::vector<LogitEdit> assumed(1);
  std::vector<LogitEdit> actual(1);
  before.AppendTo(assumed, drafts);
  after.AppendTo(actual);
  RC_ASSERT(std::ranges::equal(assumed, actual, [](const LogitEdit& a, const LogitEdit& b) {
    return a.token == b.token && a.penalty == b.penalty && a.bias == b.bias;
  }));
}

using Tokens = std::vector<TokenId>;

// Tries every length, from the longest, at every place, from the latest.
Tokens ExtendByScanning(Tokens text, const Tokens& drafts, int count, int shortest, int longest) {
  const int size = static_cast<int>(text.size());
  text.insert(text.end(), drafts.begin(), drafts.end());
  for (int length = longest; length >= shortest; --length) {
    for (int next = size - 1; next >= length; --next) {
      if (!std::equal(text.end() - length, text.end(), text.begin() + next - length)) continue;
      while (std::ssize(text) < size + count) text.push_back(text[next++]);
      return {text.begin() + size, text.end()};
    }
  }
  return drafts;
}

RC_GTEST_PROP(NgramIndexTest, AGrowingIndexFindsWhatAScanFinds, ()) {
  const auto any_token = rc::gen::element(0, 1, 2, 70'000);
  const int shortest = *rc::gen::element(1, 2, 3);
  const int longest = shortest + *rc::gen::element(0, 1, 3);
  NgramIndex index(shortest, longest);
  Tokens tokens;
  while (tokens.size() < 30) {  // No chain is long enough to be cut short.
    for (int i = *rc::gen::element(1, 2, 3); i > 0; --i) tokens.push_back(*any_token);
    Tokens drafts = *rc::gen::container<Tokens>(*rc::gen::element(0, 0, 1, 2), any_token);
    const Tokens expected = ExtendByScanning(tokens, drafts, 4, shortest, longest);
    index.Extend(tokens, drafts, 4);
    RC_ASSERT(drafts == expected);
  }
}

// A device's milliseconds for a step: attention by sequence, the rest by row, and drafting.
struct Costs {
  const char* name;
  double (*of_rows)(double rows);
  double per_sequence;
  double per_draft_pass;
};

constexpr Costs kDevices[] = {
    // Rows cost less and less as they come to touch every expert. 2, 4, 6.5, 11 and 17 ms for 1, 8,
    // 32, 128 and 256 sequences are near enough.
    {"experts", [](double rows) { return 1.6 + 4.2 * -std::expm1(-rows / 11) + 0.009 * rows; },
     0.035, 0.25},
    {"arithmetic", [](double rows) { return 0.1 + rows; }, 0, 0.1},
    {"tiles", [](double rows) { return 1 + 2 * std::ceil(rows / 64); }, 0.01, 0.1},
};

struct Load {
  int batch = 1;
  double first_rate = 0;  // Of acceptance.
  double later_rate = 0;
  double match_rate = 1;  // Below 1, some sequences have no drafts, as with n-grams.
};

// Steps whose times are noisy, now and then stall, and grow with the contexts.
class Simulation {
 public:
  Simulation(const Costs& costs, int most) : costs_(costs), most_(most), controller_(most) {}

  // Tokens a second, as a multiple of what plain steps give.
  double Speedup(const Load& load, int steps) {
    double seconds = 0;
    double plain_seconds = 0;
    for (int step = 0; step < steps; ++step) {
      context_ = 0.5 + static_cast<double>(step) / steps;
      const int count = controller_.Choose(load.batch);
      const int verified = std::min(count, std::exchange(drafts_made_, count));
      int rows = load.batch;
      int tokens = load.batch;
      for (int i = 0; i < load.batch; ++i) {
        const int drafts = Uniform() < load.match_rate ? verified : 0;
        int run = 0;
        while (run < drafts && Uniform() < (run == 0 ? load.first_rate : load.later_rate)) ++run;
        controller_.NoteAccepted(run);
        rows += drafts;
        tokens += run;
      }
      const double time = TimeOf(load, rows, count);
      controller_.NoteTime(time * (1 + 0.05 * Uniform()) * (Uniform() < 0.01 ? 3 : 1));
      seconds += time;
      plain_seconds += TimeOf(load, load.batch, 0) * tokens / load.batch;
    }
    return plain_seconds / seconds;
  }

  // That of the best fixed count.
  double BestSpeedup(const Load& load) {
    context_ = 1;
    double best = 1;
    double tokens = 1;
    for (int count = 1; count <= most_; ++count) {
      tokens += load.match_rate * load.first_rate * std::pow(load.later_rate, count - 1);
      const double rows = load.batch * (1 + load.match_rate * count);
      best = std::max(best, tokens * TimeOf(load, load.batch, 0) / TimeOf(load, rows, count));
    }
    return best;
  }

 private:
  double Uniform() { return static_cast<double>(DeriveKey(1, ++draws_) >> 11) * 0x1p-53; }
  double TimeOf(const Load& load, double rows, int count) const {
    const int passes = load.match_rate < 1 ? 0 : count;
    return costs_.of_rows(rows) + costs_.per_sequence * load.batch * context_ +
           costs_.per_draft_pass * passes * (1 + load.batch / 128.0);
  }

  Costs costs_;
  int most_;
  DraftController controller_;
  int drafts_made_ = 0;
  double context_ = 1;
  uint64_t draws_ = 0;
};

TEST(DraftControllerTest, NoLoadIsSlowerThanPlainStepsOrFarFromTheBestCount) {
  double worst = 1;
  double worst_share = 1;
  for (const Costs& costs : kDevices) {
    for (int most : {1, kMaxDrafts}) {
      for (int batch : {1, 2, 8, 33, 64, 256}) {
        for (const Load& load : {Load{batch, 0, 0},
                                 {batch, 0.15, 0.15},
                                 {batch, 0.3, 0.3},
                                 {batch, 0.5, 0.5},
                                 {batch, 0.7, 0.7},
                                 {batch, 0.9, 0},
                                 {batch, 1, 1},
                                 {batch, 0.2, 0.8, 0.5},
                                 {batch, 0.7, 0.8, 0.3}}) {
          Simulation simulation(costs, most);
          const double speedup = simulation.Speedup(load, 1000);
          const double share = speedup / simulation.BestSpeedup(load);
          // This leaves 2% for the draft layer's cache, which is written in plain steps too.
          EXPECT_TRUE(speedup > 0.97 && share > 0.85)
              << costs.name << ", at most " << most << ", batch " << batch << ", acceptance "
              << load.first_rate << " of " << load.match_rate << ": " << speedup << ", " << share
              << " of the best";
          worst = std::min(worst, speedup);
          worst_share = std::min(worst_share, share);
        }
      }
    }
  }
  std::cout << "worst speedup " << worst << "; worst share of the best " << worst_share << "\n";
}

TEST(DraftControllerTest, FollowsChangesOfAcceptanceAndOfTheBatch) {
  Simulation simulation(kDevices[0], kMaxDrafts);
  for (const Load& load : {Load{1, 0.9, 0.9},
                           {1, 0, 0},
                           {1, 0.9, 0.9},
                           {256, 0.1, 0.1},
                           {64, 0.8, 0.8},
                           {64, 0, 0},
                           {1, 0.8, 0.8}}) {
    const double speedup = simulation.Speedup(load, 2000);
    EXPECT_GT(speedup, 0.95) << load.batch << " at " << load.first_rate;
    EXPECT_GT(speedup, 0.85 * simulation.BestSpeedup(load))
        << load.batch << " at " << load.first_rate;
  }
}

}  // namespace
}  // namespace waybill
