#include "scheduler/checked_request.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "image/placeholders.h"

namespace waybill {
namespace {

// Below this, dividing by the temperature only risks overflow.
constexpr float kLeastTemperature = 1e-6f;
// These keep every edited logit finite.
constexpr float kMostBias = 1e9f;
constexpr float kMostPenalty = 1e3f;
constexpr float kForbidden = -std::numeric_limits<float>::infinity();

// Refuses NaN too.
template <class T>
void CheckRange(const char* field, T value, T least, T most) {
  if (value >= least && value <= most) return;
  throw RequestError(field,
                     fmt::format("{} is {}, but must be from {} to {}", field, value, least, most));
}

void CheckCount(const char* field, size_t count, size_t most, std::string_view things) {
  if (count <= most) return;
  throw RequestError(
      field, fmt::format("{} has {} {}, but at most {} are allowed", field, count, things, most));
}

void CheckToken(const char* field, TokenId token, int vocabulary) {
  if (token >= 0 && token < vocabulary) return;
  throw RequestError(field, fmt::format("{} holds the token id {}, but the model's are 0 to {}",
                                        field, token, vocabulary - 1));
}

void CheckPrompt(const Request& request, const RequestRules& rules) {
  const size_t size = request.prompt.size();
  if (size == 0) throw RequestError("prompt", "the prompt has no tokens; give at least one");
  const bool generates = request.stop.max_tokens != 0;
  if (size + (generates ? 1 : 0) > static_cast<size_t>(rules.context)) {
    throw RequestError("prompt",
                       fmt::format("the prompt has {} tokens, but the maximum context length is "
                                   "{}, output included; shorten it or raise --max-model-len",
                                   size, rules.context));
  }
  for (TokenId token : request.prompt) CheckToken("prompt", token, rules.vocabulary);
}

void SettleSampling(SamplingParams& sampling, int vocabulary) {
  CheckRange("temperature", sampling.temperature, 0.0f, 1e6f);
  CheckRange("top_p", sampling.top_p, 0.0f, 1.0f);
  CheckRange("min_p", sampling.min_p, 0.0f, 1.0f);
  CheckRange("repetition_penalty", sampling.repetition_penalty, 1e-3f, kMostPenalty);
  CheckRange("presence_penalty", sampling.presence_penalty, -2.0f, 2.0f);
  CheckRange("frequency_penalty", sampling.frequency_penalty, -2.0f, 2.0f);
  CheckCount("logit_bias", sampling.logit_bias.size(), vocabulary, "entries");
  for (const auto& [token, bias] : sampling.logit_bias) {
    CheckToken("logit_bias", token, vocabulary);
    if (bias != kForbidden) CheckRange("logit_bias", bias, -kMostBias, kMostBias);
  }
  if (sampling.top_k < 0 || sampling.top_k >= vocabulary) sampling.top_k = 0;
  if (sampling.temperature < kLeastTemperature || sampling.top_p == 0) {
    sampling.temperature = sampling.min_p = 0;
    sampling.top_k = 0;
    sampling.top_p = 1;
  }
}

void SettleLength(StopConditions& stop, int room) {
  constexpr int kAny = std::numeric_limits<int>::max();
  const int asked = stop.max_tokens.value_or(kAny);
  CheckRange("max_tokens", asked, 0, kAny);
  CheckRange("min_tokens", stop.min_tokens, 0, asked);
  stop.max_tokens = std::min(asked, room);
}

void SortDistinct(std::vector<TokenId>& tokens) {
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
}

void SettleStopTokens(StopConditions& stop, const RequestRules& rules) {
  CheckCount("stop_token_ids", stop.token_ids.size(), kMaxStopTokens, "ids");
  for (TokenId token : stop.token_ids) CheckToken("stop_token_ids", token, rules.vocabulary);
  if (!stop.ignore_eos) {
    stop.token_ids.insert(stop.token_ids.end(), rules.eos_tokens.begin(), rules.eos_tokens.end());
  }
  SortDistinct(stop.token_ids);
}

void CheckStopStrings(std::span<const std::string> strings, const RequestRules& rules) {
  CheckCount("stop", strings.size(), kMaxStopStrings, "strings");
  for (const std::string& text : strings) {
    if (text.empty()) throw RequestError("stop", "stop holds an empty string; leave it out");
    CheckCount("stop", text.size(), kMaxStopStringBytes, "bytes in one string");
  }
  if (!strings.empty() && !rules.has_tokenizer) {
    throw RequestError("stop",
                       "stop needs a tokenizer, and the model has none; use stop_token_ids");
  }
}

void CheckSomeTokenIsAllowed(const Request& request, int vocabulary) {
  std::vector<TokenId> forbidden;
  if (request.stop.min_tokens > 0) forbidden = request.stop.token_ids;
  for (const auto& [token, bias] : request.sampling.logit_bias) {
    if (bias == kForbidden) forbidden.push_back(token);
  }
  SortDistinct(forbidden);
  if (std::ssize(forbidden) < vocabulary) return;
  throw RequestError("logit_bias",
                     "logit_bias, with the stop tokens that min_tokens holds back, forbids every "
                     "token; allow at least one");
}

void SettleLogprobs(Request& request, const RequestRules& rules) {
  LogprobOptions& logprobs = request.logprobs;
  const int prompt_size = static_cast<int>(request.prompt.size());
  CheckRange("top_logprobs", logprobs.top, 0, rules.max_logprobs);
  CheckRange("prompt_logprobs", logprobs.prompt_top, 0, rules.max_logprobs);
  CheckRange("logprob_start_len", logprobs.prompt_start.value_or(0), 0, prompt_size);
  CheckCount("token_ids_logprob", logprobs.probes.size(), kMaxProbes, "ids");
  for (TokenId token : logprobs.probes) CheckToken("token_ids_logprob", token, rules.vocabulary);

  logprobs.top = std::min(logprobs.top, rules.vocabulary);
  logprobs.prompt_top = std::min(logprobs.prompt_top, rules.vocabulary);
  logprobs.prompt_start = std::max(logprobs.prompt_start.value_or(prompt_size), 1);
  const SamplingParams& sampling = request.sampling;
  logprobs.kept_sets &= sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0;
}

PromptImages TakeImages(Request& request, const RequestRules& rules) {
  if (rules.image_cells == 0) {
    if (request.images.empty()) return {};
    throw RequestError("images", "the request has images, but the model takes only text");
  }
  for (const Image& image : request.images) {
    CheckCount("images", image.cells(), rules.image_cells, "cells in one image");
  }
  const std::vector<int> firsts = LocateImages(request.prompt, request.images, rules.image_tokens);
  return {std::exchange(request.images, {}), firsts};
}

}  // namespace

CheckedRequest CheckRequest(Request request, const RequestRules& rules, uint64_t spare_seed) {
  CheckPrompt(request, rules);
  CheckRange("n", request.n, 1, kMaxChoices);
  CheckCount("cache_salt", request.cache_salt.size(), kMaxCacheSaltBytes, "bytes");
  if (request.trace && !rules.records_routes) {
    throw RequestError("return_routed_experts",
                       "the request asks for its routed experts, but they are not recorded; start "
                       "with --routing-replay-config");
  }
  SettleSampling(request.sampling, rules.vocabulary);
  request.sampling.seed = request.sampling.seed.value_or(spare_seed);
  SettleLength(request.stop, rules.context - static_cast<int>(request.prompt.size()));
  SettleStopTokens(request.stop, rules);
  CheckStopStrings(request.stop.strings, rules);
  CheckSomeTokenIsAllowed(request, rules.vocabulary);
  SettleLogprobs(request, rules);
  StopStrings stop_strings(std::exchange(request.stop.strings, {}));
  PromptImages images = TakeImages(request, rules);
  return {std::move(request), std::move(stop_strings), std::move(images)};
}

}  // namespace waybill
