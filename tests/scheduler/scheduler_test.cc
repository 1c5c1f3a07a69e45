#include "scheduler/scheduler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "harness.h"

namespace waybill {
namespace {

Request AnyRequest(int context) {
  // Mostly beside a page's boundary.
  const int size = OneIn(3) ? Between(1, context) : Between(0, 4) * kPageTokens + Between(-1, 2);
  const int max_tokens = *rc::gen::element(0, 1, 3, 70, 70);
  const int longest = max_tokens == 0 ? context : context - 1;
  Request request = FakeRequest(std::clamp(size, 1, longest), max_tokens, Between(0, 1));
  const int prompt_size = static_cast<int>(request.prompt.size());
  if (OneIn(3)) request.prompt[Between(0, prompt_size - 1)] = 0;
  if (OneIn(3)) request.n = Between(2, 7);
  if (OneIn(4)) request.logprobs.prompt_start = Between(0, prompt_size);
  if (OneIn(4)) request.logprobs.top = Between(1, Harness::kMostScores);
  if (OneIn(4)) request.logprobs.prompt_top = Between(1, Harness::kMostScores);
  if (OneIn(4)) request.logprobs.probes = {3, 1};
  if (OneIn(4)) request.sampling.repetition_penalty = 2;
  if (OneIn(5)) request.cache_salt = "salt";
  request.sampling.top_k = 5;
  request.logprobs.kept_sets = OneIn(3);
  request.stream = OneIn(2);
  return request;
}

SpeculationOptions AnySpeculation() {
  if (OneIn(4)) return {};
  const int drafts = Between(1, kMaxDrafts);
  return {
      .drafts = drafts, .model_drafts = Between(0, drafts), .min_ngram = 1, .adaptive = OneIn(4)};
}

RC_GTEST_PROP(SchedulerTest, AnyLoadGivesRightAnswersAndReturnsEveryPage, ()) {
  Harness harness({.rows = *rc::gen::element(3, 17, 64, 1000),
                   .sequences = Between(1, 9),
                   .draws = Between(1, 30),
                   .pages = *rc::gen::element(1, 2, 3, 5, 8, 30),
                   .prefix_caching = OneIn(2),
                   .speculation = AnySpeculation(),
                   .right_percent = *rc::gen::element(0, 70, 100)});
  std::map<RequestId, Request> requests;
  std::set<RequestId> aborted;
  for (int left = Between(1, 8); left > 0; --left) {
    const Request request = AnyRequest(std::min(harness.context(), 300));
    const RequestId id = harness.Submit(request);
    requests[id] = request;
    for (int i = *rc::gen::element(0, 0, 1, 2, 30); i > 0 && !harness.idle(); --i)
      harness.RunStep();
    if (OneIn(6)) harness.Abort(*aborted.insert(Between(1, static_cast<int>(id))).first);
  }
  harness.RunToEnd();
  RC_ASSERT(!testing::Test::HasFailure());

  for (const auto& [id, request] : requests) {
    const size_t room = harness.context() - request.prompt.size();
    for (int choice = 0; choice < request.n; ++choice) {
      const Update& result = harness.Result(id, choice);
      RC_ASSERT(result.finish.has_value());
      if (result.finish->reason == FinishReason::kAbort) {
        RC_ASSERT(aborted.contains(id));
        RC_ASSERT((result.tokens.empty() ? !result.trace : IsRight(result, request)));
      } else {
        RC_ASSERT(result.tokens.size() == std::min<size_t>(*request.stop.max_tokens, room));
        RC_ASSERT(IsRight(result, request));
      }
      if (result.tokens.empty()) continue;
      RC_ASSERT(1 + result.drafts.steps + result.drafts.accepted == std::ssize(result.tokens));
    }
  }
}

TEST(SchedulerTest, HitsCoverWholePagesBeforeTheLastTokenUnderOneSalt) {
  Harness harness;
  EXPECT_EQ(harness.Run(FakeRequest(192, 2)).cached_tokens, 0);
  EXPECT_EQ(harness.Run(FakeRequest(192, 2)).cached_tokens, 128);
  EXPECT_EQ(harness.Run(FakeRequest(193, 2)).cached_tokens, 192);
  EXPECT_EQ(harness.Run(FakeRequest(100, 2)).cached_tokens, 64);
  Request salted = FakeRequest(193, 2);
  salted.cache_salt = "other";
  EXPECT_EQ(harness.Run(salted).cached_tokens, 0);
}

TEST(SchedulerTest, TheNextTurnFindsTheOutputOfTheLast) {
  Harness harness;
  Request request = FakeRequest(10, 130);
  for (const ScoredToken& drawn : harness.Run(request).tokens)
    request.prompt.push_back(drawn.token);
  const Update& second = harness.Run(request);
  EXPECT_EQ(second.cached_tokens, 128);
  EXPECT_TRUE(IsRight(second, request));
}

TEST(SchedulerTest, AHitStopsShortOfTheScoredPositions) {
  Harness harness;
  Request request = FakeRequest(200, 0);
  harness.Run(request);
  for (const auto& [start, cached] : {std::pair(0, 0), {128, 64}, {129, 128}}) {
    request.logprobs.prompt_start = start;
    const Update& result = harness.Run(request);
    EXPECT_EQ(result.cached_tokens, cached);
    EXPECT_TRUE(IsRight(result, request));
  }
}

TEST(SchedulerTest, GroupsThatArriveTogetherComputeEachPromptOnceAndSideBySide) {
  Harness harness;
  for (int i = 0; i < 8; ++i) harness.Submit(FakeRequest(130, 1, /*theme=*/i / 4));
  harness.RunToEnd();
  EXPECT_EQ(harness.rows(), 2 * (130 + 3 * 2));
  EXPECT_EQ(harness.steps(), 2);
}

TEST(SchedulerTest, ChoicesShareTheirPromptWithoutThePrefixCacheAndBeyondTheBatch) {
  for (int prompt_size : {1, 30, 128, 129}) {
    Harness harness({.sequences = 4, .prefix_caching = false});
    Request request = FakeRequest(prompt_size, 1);
    request.n = 9;
    const RequestId id = harness.Submit(request);
    harness.RunToEnd();
    EXPECT_EQ(harness.rows(), prompt_size + 8);
    EXPECT_EQ(harness.steps(), 3);
    for (int i = 0; i < request.n; ++i) EXPECT_TRUE(IsRight(harness.Result(id, i), request));
  }
}

TEST(SchedulerTest, ALongPromptDoesNotDelayTokens) {
  Harness harness({.rows = 16});
  const RequestId decoding = harness.Submit(FakeRequest(4, 50));
  harness.Submit(FakeRequest(500, 1, /*theme=*/1));
  for (int i = 0; i < 20; ++i) EXPECT_EQ(harness.RunStep().tokens.size(), 16);
  EXPECT_EQ(harness.Result(decoding).tokens.size(), 20);
}

TEST(SchedulerTest, RecomputationLeavesCommittedRowsAlone) {
  Harness harness({.pages = 3, .prefix_caching = false});
  const Request younger = FakeRequest(40, 100, /*theme=*/1);
  harness.Submit(FakeRequest(40, 100));
  const RequestId id = harness.Submit(younger);
  while (harness.stats().preemptions == 0) harness.RunStep();
  const Update before = Expected(younger, 0, harness.Result(id).tokens.size());
  ASSERT_EQ(before.trace->rows(), kPageTokens);
  harness.model().Perturb();
  harness.RunToEnd();
  const Trace& trace = *harness.Result(id).trace;
  EXPECT_EQ(trace.rows(), 139);
  EXPECT_EQ(trace.blocks()[0]->ids, before.trace->Flatten());
  EXPECT_FALSE(IsRight(harness.Result(id), younger));
}

TEST(SchedulerTest, ABadDrawFailsItsRequestAloneAndHidesItsPages) {
  Harness harness;
  Request doomed = FakeRequest(130, 9);
  doomed.n = 20;
  const Request healthy = FakeRequest(70, 9, /*theme=*/1);
  const RequestId healthy_id = harness.Submit(healthy);
  const RequestId doomed_id = harness.Submit(doomed);
  harness.RunStep();
  harness.RunStep(/*spoiled_draw=*/2);
  harness.RunToEnd();
  for (int choice = 0; choice < doomed.n; ++choice) {
    EXPECT_EQ(harness.Result(doomed_id, choice).finish->reason, FinishReason::kError);
    EXPECT_FALSE(harness.Result(doomed_id, choice).trace);
  }
  EXPECT_TRUE(IsRight(harness.Result(healthy_id), healthy));
  EXPECT_EQ(harness.Run(doomed).cached_tokens, 0);
  EXPECT_EQ(harness.Run(healthy).cached_tokens, 64);
}

TEST(SchedulerTest, AnAbortFreesPagesAtOnceAndHasATraceOnlyAfterThePrompt) {
  Harness harness({.rows = 50});
  const RequestId decoding = harness.Submit(FakeRequest(10, 9));
  const RequestId prefilling = harness.Submit(FakeRequest(300, 9, /*theme=*/1));
  const RequestId queued = harness.Submit(FakeRequest(10, 9, /*theme=*/2));
  harness.RunStep();
  harness.RunStep();
  for (RequestId id : {decoding, prefilling, queued, queued}) harness.Abort(id);
  EXPECT_TRUE(harness.idle());
  EXPECT_EQ(harness.stats().held_pages, 0);
  EXPECT_EQ(harness.Result(decoding).trace->rows(), 11);
  EXPECT_FALSE(harness.Result(prefilling).trace);
  EXPECT_FALSE(harness.Result(queued).trace);
  EXPECT_EQ(harness.Result(queued).finish->reason, FinishReason::kAbort);
}

TEST(SchedulerTest, AShortUnstreamedChoiceSendsTwoUpdates) {
  Harness harness;
  Request request = FakeRequest(5, 30);
  request.stream = false;
  EXPECT_EQ(harness.Run(request).tokens.size(), 30);
  EXPECT_EQ(harness.updates_seen(), 2);
}

// Makes the fake model draw nothing but `token`.
Request Repeating(TokenId token) {
  Request request = FakeRequest(5, 10);
  for (TokenId other = 0; other < FakeModel::kVocabulary; ++other) {
    if (other != token) request.sampling.logit_bias.push_back({other, -INFINITY});
  }
  return request;
}

TEST(SchedulerTest, AStopTokenIsReturnedAndBeatsTheLength) {
  Request request = Repeating(12);
  request.stop = {.max_tokens = 1, .token_ids = {30, 12}};
  const Update result = Harness().Run(request);
  EXPECT_EQ(result.finish, (Finish{.reason = FinishReason::kStopToken, .stop_token = 12}));
  EXPECT_EQ(result.tokens.at(0).token, 12);
  EXPECT_EQ(result.trace->rows(), 5);
}

TEST(SchedulerTest, WhileAdmissionIsHeldOnlyTheRunningChoicesFinish) {
  Harness harness({.sequences = 2});
  Request group = FakeRequest(5, 20);
  group.n = 5;
  const RequestId id = harness.Submit(group);
  while (harness.stats().running < 2) harness.RunStep();
  harness.HoldAdmission(true);
  harness.Submit(FakeRequest(3, 1, 1));
  while (!harness.idle()) harness.RunStep();
  EXPECT_TRUE(harness.Result(id, 0).finish && harness.Result(id, 1).finish);
  EXPECT_EQ(harness.stats().waiting, 3 + 1);
  harness.HoldAdmission(false);
  harness.RunToEnd();
  EXPECT_EQ(harness.Result(id, 4).tokens.size(), 20);
}

TEST(SchedulerTest, AStopStringSpansTokensAndWaitsForMinTokens) {
  Request request = Repeating(12);
  request.stop.strings = {"2><1"};
  for (const auto& [min_tokens, tokens] : {std::pair(0, 2), {2, 2}, {7, 7}}) {
    request.stop.min_tokens = min_tokens;
    const Update result = Harness().Run(request);
    EXPECT_EQ(result.finish, (Finish{.reason = FinishReason::kStopString,
                                     .stop_string = "2><1",
                                     .bytes_after_stop = 2}));
    EXPECT_EQ(result.tokens.size(), tokens);
    EXPECT_EQ(result.trace->rows(), 4 + tokens);
  }
}

TEST(SchedulerTest, SpecialTokensAreSearchedOnlyIfTheyAreKept) {
  Request request = Repeating(Harness::kSpecialToken);
  request.stop.strings = {"<"};
  EXPECT_EQ(Harness().Run(request).finish->reason, FinishReason::kLength);
  request.stop.skip_special_tokens = false;
  EXPECT_EQ(Harness().Run(request).finish->reason, FinishReason::kStopString);
}

}  // namespace
}  // namespace waybill
