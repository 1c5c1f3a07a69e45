// What a request is turned into: its normal form, its logit edits and its stop strings.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <climits>
#include <cmath>
#include <map>

#include "base/errors.h"
#include "scheduler/checked_request.h"
#include "scheduler/logit_edits.h"

namespace waybill {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

CheckedRequest Check(Request request, bool has_tokenizer = true) {
  const RequestRules rules{.vocabulary = 10,
                           .context = 8,
                           .max_logprobs = 20,
                           .eos_tokens = {9},
                           .has_tokenizer = has_tokenizer};
  return CheckRequest(std::move(request), rules, /*spare_seed=*/5);
}

// "field: message"
std::string RefusalOf(Request request, bool has_tokenizer = true) {
  try {
    Check(std::move(request), has_tokenizer);
  } catch (const RequestError& error) {
    return error.field() + ": " + error.what();
  }
  return "accepted";
}

TEST(CheckRequestTest, NamesTheFieldOfEachFault) {
  std::vector<TokenBias> all_but_eos(9);
  for (TokenId token = 0; token < 9; ++token) all_but_eos[token] = {token, -INFINITY};
  const std::pair<std::string, Request> cases[] = {
      {"n", {.n = 0}},
      {"n", {.n = kMaxChoices + 1}},
      {"temperature", {.sampling = {.temperature = NAN}}},
      {"temperature", {.sampling = {.temperature = -1}}},
      {"top_p", {.sampling = {.top_p = 1.5f}}},
      {"min_p", {.sampling = {.min_p = NAN}}},
      {"repetition_penalty", {.sampling = {.repetition_penalty = 0}}},
      {"presence_penalty", {.sampling = {.presence_penalty = 3}}},
      {"frequency_penalty", {.sampling = {.frequency_penalty = INFINITY}}},
      {"logit_bias", {.sampling = {.logit_bias = {{10, 1}}}}},
      {"logit_bias", {.sampling = {.logit_bias = {{1, INFINITY}}}}},
      {"logit_bias", {.sampling = {.logit_bias = all_but_eos}, .stop = {.min_tokens = 1}}},
      {"max_tokens", {.stop = {.max_tokens = -1}}},
      {"min_tokens", {.stop = {.max_tokens = 2, .min_tokens = 3}}},
      {"stop_token_ids", {.stop = {.token_ids = {-1}}}},
      {"stop_token_ids", {.stop = {.token_ids = std::vector<TokenId>(kMaxStopTokens + 1)}}},
      {"stop", {.stop = {.strings = {""}}}},
      {"stop", {.stop = {.strings = {std::string(kMaxStopStringBytes + 1, 'a')}}}},
      {"stop", {.stop = {.strings = std::vector<std::string>(kMaxStopStrings + 1, "a")}}},
      {"top_logprobs", {.logprobs = {.top = 21}}},
      {"prompt_logprobs", {.logprobs = {.prompt_top = -1}}},
      {"logprob_start_len", {.logprobs = {.prompt_start = 3}}},
      {"token_ids_logprob", {.logprobs = {.probes = {10}}}},
      {"cache_salt", {.cache_salt = std::string(kMaxCacheSaltBytes + 1, 'a')}},
      {"return_routed_experts", {.trace = true}},
  };
  for (auto [field, request] : cases) {
    request.prompt = {1, 2};
    EXPECT_THAT(RefusalOf(request), testing::StartsWith(field + ": "));
  }
  EXPECT_THAT(RefusalOf({.prompt = {1}, .stop = {.strings = {"a"}}}, /*has_tokenizer=*/false),
              HasSubstr("tokenizer"));
}

TEST(CheckRequestTest, ThePromptMustExistAndLeaveRoom) {
  EXPECT_THAT(RefusalOf({}), HasSubstr("no tokens"));
  EXPECT_THAT(RefusalOf({.prompt = {10}}), HasSubstr("token id 10"));
  EXPECT_THAT(RefusalOf({.prompt = {-1}}), HasSubstr("token id -1"));
  const std::vector<TokenId> full(8);
  EXPECT_THAT(RefusalOf({.prompt = full}), HasSubstr("context length"));
  EXPECT_EQ(RefusalOf({.prompt = full, .stop = {.max_tokens = 0}}), "accepted");
}

TEST(CheckRequestTest, SettlesWhatIsLeftOpen) {
  const CheckedRequest request = Check({.prompt = {1, 2},
                                        .sampling = {.top_k = 100'000'000},
                                        .stop = {.max_tokens = INT_MAX, .token_ids = {4, 4}},
                                        .logprobs = {.top = 20, .kept_sets = true}});
  EXPECT_EQ(request.sampling.top_k, 0);
  EXPECT_EQ(request.sampling.seed, 5);
  EXPECT_EQ(request.stop.max_tokens, 6);
  EXPECT_THAT(request.stop.token_ids, ElementsAre(4, 9));
  EXPECT_EQ(request.logprobs.top, 10);
  EXPECT_FALSE(request.logprobs.kept_sets);
  EXPECT_THAT(Check({.prompt = {1}, .stop = {.ignore_eos = true}}).stop.token_ids, ElementsAre());
  EXPECT_EQ(Check({.prompt = {1}, .sampling = {.top_p = 0}}).sampling.temperature, 0);
  EXPECT_EQ(Check({.prompt = {1}, .sampling = {.temperature = 1e-30f}}).sampling.temperature, 0);
}

// Each token's penalty and bias.
using EditTable = std::map<TokenId, std::pair<float, float>>;

EditTable TableOf(const LogitEdits& edits) {
  EditTable table;
  std::vector<LogitEdit> list;
  edits.AppendTo(list);
  for (const LogitEdit& edit : list) {
    EXPECT_TRUE(table.try_emplace(edit.token, edit.penalty, edit.bias).second);
  }
  return table;
}

TEST(LogitEditsTest, FollowsThePromptTheOutputAndMinTokens) {
  const CheckedRequest request = Check({.prompt = {1, 2, 1},
                                        .sampling = {.repetition_penalty = 2,
                                                     .presence_penalty = 0.5f,
                                                     .frequency_penalty = 0.25f,
                                                     .logit_bias = {{2, 4}, {9, 1}}},
                                        .stop = {.min_tokens = 3}});
  LogitEdits edits(request);
  EXPECT_EQ(TableOf(edits), (EditTable{{1, {2, 0}}, {2, {2, 4}}, {9, {1, -INFINITY}}}));
  edits.Add(2);
  edits.Add(2);
  EXPECT_EQ(TableOf(edits), (EditTable{{1, {2, 0}}, {2, {2, 3}}, {9, {1, -INFINITY}}}));
  edits.Add(5);
  EXPECT_EQ(TableOf(edits), (EditTable{{1, {2, 0}}, {2, {2, 3}}, {5, {2, -0.75f}}, {9, {1, 1}}}));
}

TEST(LogitEditsTest, ANeutralRequestHasNone) {
  const CheckedRequest request = Check({.prompt = {1}});
  LogitEdits edits(request);
  edits.Add(3);
  EXPECT_TRUE(TableOf(edits).empty());
}

std::string AnyText(int least, int most) {
  const int size = *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
  return *rc::gen::container<std::string>(size, rc::gen::element('a', 'a', 'b'));
}

RC_GTEST_PROP(StopStringsTest, AgreesWithAPlainSearch, ()) {
  const std::vector<std::string> strings = {AnyText(1, 6), AnyText(2, 6), AnyText(4, 9)};
  const StopStrings stop(strings);
  StopStrings::State state;
  std::string text;
  for (int i = 0; i < 20; ++i) {
    const std::string piece = AnyText(0, 4);
    std::string expected;
    size_t end = 0;
    for (char byte : piece) {
      text += byte;
      if (!expected.empty()) continue;
      end = text.size();
      for (const std::string& string : strings) {
        if (text.ends_with(string) && string.size() > expected.size()) expected = string;
      }
    }
    const auto match = stop.Advance(state, piece);
    RC_ASSERT(std::string(match ? match->string : "") == expected);
    if (match) RC_ASSERT(match->bytes_after + end == text.size());
  }
}

}  // namespace
}  // namespace waybill
