#pragma once

#include <rapidcheck.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "fake_model.h"
#include "scheduler/scheduler.h"

namespace waybill {

struct HarnessOptions {
  int rows = 512;
  int sequences = 8;
  int draws = 8;
  int pages = 64;
  bool prefix_caching = true;
  SpeculationOptions speculation;
  int right_percent = 100;  // Of the draft layer's drafts.
};

// Prompts of one `theme` begin alike.
inline Request FakeRequest(int prompt_size, int max_tokens, int theme = 0) {
  Request request{.sampling = {.seed = 7}, .stop = {.max_tokens = max_tokens}, .trace = true};
  for (int i = 0; i < prompt_size; ++i) {
    request.prompt.push_back(FakeModel::TokenOf(DeriveKey(theme, i), 0));
  }
  return request;
}

inline int Between(int least, int most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}
inline bool OneIn(int n) { return Between(1, n) == n; }

inline ScoredToken ExpectedScore(uint64_t state, TokenId token, int top, const Request& request) {
  ScoredToken score{.token = token, .logprob = FakeModel::LogprobOf(state, token), .rank = 1};
  for (TokenId i = 0; i < top; ++i) score.tops.push_back({i, FakeModel::LogprobOf(state, i)});
  for (TokenId i : request.logprobs.probes) score.probes.push_back(FakeModel::LogprobOf(state, i));
  return score;
}

// What the fake model gives a choice, worked out without a scheduler.
inline Update Expected(const Request& request, int choice, size_t outputs) {
  const LogprobOptions& logprobs = request.logprobs;
  const int prompt_size = static_cast<int>(request.prompt.size());
  Update expected{.trace = Trace(FakeModel::kMoeLayers, FakeModel::kTopK)};
  uint64_t state = 0;
  TokenId token = request.prompt[0];
  for (int next = 1; std::cmp_less(next, prompt_size + outputs); ++next) {
    state = FakeModel::NextState(state, token);
    expected.trace->Append(FakeModel::RouteOf(state));
    if (next < prompt_size) {
      token = request.prompt[next];
      if (choice > 0 || next < logprobs.prompt_start.value_or(prompt_size)) continue;
      expected.prompt_scores.push_back(ExpectedScore(state, token, logprobs.prompt_top, request));
    } else {
      token = FakeModel::TokenOf(state, NoiseKey(*request.sampling.seed, choice, next));
      expected.tokens.push_back(ExpectedScore(state, token, logprobs.top, request));
      if (logprobs.kept_sets) expected.tokens.back().kept_set = {token};
    }
  }
  return expected;
}

inline bool IsRight(const Update& result, const Request& request) {
  const Update expected = Expected(request, result.choice, result.tokens.size());
  return result.tokens == expected.tokens && result.prompt_scores == expected.prompt_scores &&
         result.trace == expected.trace;
}

// A scheduler on a FakeModel, with the updates of each choice joined. Token t reads "<t>".
class Harness {
 public:
  static constexpr int kMostScores = 5;  // Of a draw's tops, or its probes, and so of a step's.
  static constexpr TokenId kSpecialToken = 39;
  static constexpr int kFixedCost = 4;  // Of a step, in rows.

  explicit Harness(const HarnessOptions& options = {})
      : limits_{.rows = options.rows,
                .ranges = options.sequences,
                .context = options.pages * kPageTokens,
                .draws = options.draws,
                .edits = FakeModel::kVocabulary,
                .probes = kMostScores,
                .tops = kMostScores,
                .drafts = options.speculation.model_drafts},
        model_(limits_, options.pages, options.right_percent),
        scheduler_({.limits = limits_,
                    .pages = options.pages,
                    .prefix_caching = options.prefix_caching,
                    .vocabulary_size = FakeModel::kVocabulary,
                    .vocabulary = &vocabulary_,
                    .moe_layers = FakeModel::kMoeLayers,
                    .top_k = FakeModel::kTopK,
                    .speculation = options.speculation}) {}

  RequestId Submit(Request request) {
    const RequestRules rules{.vocabulary = FakeModel::kVocabulary,
                             .context = limits_.context,
                             .max_logprobs = kMostScores,
                             .has_tokenizer = true,
                             .records_routes = true};
    scheduler_.Submit(++last_id_, CheckRequest(std::move(request), rules, 0));
    return last_id_;
  }

  void HoldAdmission(bool held) { scheduler_.HoldAdmission(held); }

  void Abort(RequestId id) {
    scheduler_.Interrupt(id, {.reason = FinishReason::kAbort}, updates_);
    Collect();
  }

  void ChangeWeights(bool retract) {
    if (retract) scheduler_.Retract();
    model_.Perturb();
    scheduler_.SetWeightVersion("new", updates_);
    scheduler_.NoteNewWeights();
    Collect();
  }

  // `spoiled_draw` comes back as kNoToken.
  const Step& RunStep(int spoiled_draw = -1) {
    const Step& step = scheduler_.Plan();
    const StepResult result = model_.Run(step);
    if (spoiled_draw >= 0) model_.draws().at(spoiled_draw).token = kNoToken;
    scheduler_.Commit(result, updates_);
    const double seconds = kFixedCost + static_cast<double>(step.tokens.size());
    if (scheduler_.adapts_drafts()) scheduler_.AdaptDrafts(scheduler_.TakeDraftNews(seconds));
    rows_ += static_cast<int>(step.tokens.size());
    ++steps_;
    Collect();
    return step;
  }

  // A livelock fails instead of hanging.
  void RunToEnd() {
    while (!idle() && steps_ < 100'000 && !testing::Test::HasFailure()) RunStep();
    EXPECT_TRUE(idle());
    EXPECT_EQ(stats().held_pages + stats().running + stats().waiting, 0);
  }

  const Update& Run(Request request) {
    const RequestId id = Submit(std::move(request));
    RunToEnd();
    return Result(id);
  }

  const Update& Result(RequestId id, int choice = 0) { return results_[{id, choice}]; }
  bool idle() const { return scheduler_.Idle(); }
  SchedulerStats stats() const { return scheduler_.Stats(); }
  FakeModel& model() { return model_; }
  int context() const { return limits_.context; }
  int rows() const { return rows_; }
  int steps() const { return steps_; }
  int updates_seen() const { return updates_seen_; }

 private:
  static Vocabulary MakeVocabulary() {
    std::vector<Vocabulary::Token> tokens(FakeModel::kVocabulary);
    for (TokenId id = 0; id < FakeModel::kVocabulary; ++id) {
      tokens[id] = {.bytes = "<" + std::to_string(id) + ">", .special = id == kSpecialToken};
    }
    return Vocabulary(std::move(tokens));
  }

  void Collect() {
    for (Update& update : std::exchange(updates_, {})) {
      ++updates_seen_;
      Update& joined = results_[{update.request, update.choice}];
      EXPECT_FALSE(joined.finish) << "an update after the last";
      EXPECT_TRUE(update.choice == 0 || Result(update.request).request != 0) << "before choice 0";
      EXPECT_TRUE(joined.tokens.empty() || update.prompt_scores.empty()) << "late prompt scores";
      joined.tokens.insert(joined.tokens.end(), update.tokens.begin(), update.tokens.end());
      update.tokens = std::move(joined.tokens);
      if (update.prompt_scores.empty()) update.prompt_scores = std::move(joined.prompt_scores);
      joined = std::move(update);
    }
  }

  StepLimits limits_;
  Vocabulary vocabulary_ = MakeVocabulary();
  FakeModel model_;
  Scheduler scheduler_;
  RequestId last_id_ = 0;
  std::vector<Update> updates_;
  std::map<std::pair<RequestId, int>, Update> results_;
  int rows_ = 0;
  int steps_ = 0;
  int updates_seen_ = 0;
};

}  // namespace waybill
