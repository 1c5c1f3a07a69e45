// What goes into an engine and what comes out: plain values, in token ids.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "device/sampling.h"
#include "image/image.h"
#include "replay/trace.h"

namespace waybill {

using RequestId = uint64_t;

constexpr int kMaxChoices = 1024;
constexpr int kMaxStopStrings = 256;
constexpr int kMaxStopStringBytes = 4096;
constexpr int kMaxStopTokens = 4096;
constexpr int kMaxProbes = 4096;
constexpr int kMaxCacheSaltBytes = 1024;

// That of the weights that are loaded at the start.
constexpr const char* kFirstWeightVersion = "0";

struct TokenBias {
  TokenId token = 0;
  float bias = 0;  // -inf forbids the token.
};

// The defaults are neutral. device/sampling.h has the arithmetic.
struct SamplingParams {
  float temperature = 1;  // 0 is greedy.
  int top_k = 0;          // Off unless it is positive and below the vocabulary.
  float top_p = 1;        // 0 is greedy.
  float min_p = 0;
  float repetition_penalty = 1;  // On the tokens of the prompt and the output.
  float presence_penalty = 0;    // These two are on those of the output alone.
  float frequency_penalty = 0;
  std::vector<TokenBias> logit_bias;
  std::optional<uint64_t> seed;  // Without one, the engine draws one for the request.
};

struct StopConditions {
  std::optional<int> max_tokens;  // Clamped to the context. 0 only scores the prompt.
  int min_tokens = 0;  // Until then stop tokens cannot be drawn, and stop strings do not count.
  bool ignore_eos = false;  // Concerns the model's end tokens, not those below.
  std::vector<TokenId> token_ids;
  std::vector<std::string> strings;
  bool skip_special_tokens = true;  // Whether the text that is searched leaves them out.
};

// Every new token comes with its own log-probability; these ask for more.
struct LogprobOptions {
  LogprobMode mode = LogprobMode::kRaw;  // Of new tokens. The prompt's are always raw.
  int top = 0;                           // The most likely tokens at each new position.
  // Scores the prompt's tokens from this position on. The first has no score, so 0 means 1.
  std::optional<int> prompt_start;
  int prompt_top = 0;
  std::vector<TokenId> probes;  // Scored at every new and every scored position.
  bool kept_sets = false;       // Which tokens top_k, top_p and min_p left at each new position.
};

struct Request {
  std::vector<TokenId> prompt;
  int n = 1;
  SamplingParams sampling;
  StopConditions stop;
  LogprobOptions logprobs;
  std::string cache_salt;  // Only requests with equal salts share pages.
  bool trace = false;
  // If false, a choice sends its first token, and the rest in lots and when weights change.
  bool stream = true;
  std::vector<Image> images;  // One for each run of placeholders in the prompt. See ImageTokens.
};

// Log-probabilities can be -inf.
struct ScoredToken {
  TokenId token = kNoToken;
  float logprob = 0;
  int rank = 0;                    // 1 for the most likely token.
  std::vector<TokenLogprob> tops;  // By falling value.
  std::vector<float> probes;       // In the order of LogprobOptions::probes.
  std::vector<TokenId> kept_set;   // By rising id. Empty if the request cuts nothing, or is greedy.

  bool operator==(const ScoredToken&) const = default;
};

enum class FinishReason : uint8_t { kStopToken, kStopString, kLength, kAbort, kError };

struct Finish {
  FinishReason reason = FinishReason::kLength;
  TokenId stop_token = kNoToken;  // For kStopToken. It is the last token of the output too.
  std::string stop_string;        // For kStopString: the one that ends first, then the longest.
  int bytes_after_stop = 0;       // For kStopString: those of the last token that follow it.
  std::string error;              // For kError: a fault of the engine or the model.

  bool operator==(const Finish&) const = default;
};

// What speculation achieved. Each step gives one token, and one more for each accepted draft.
struct DraftCounts {
  int64_t steps = 0;  // Those after the first token, with or without drafts.
  int64_t proposed = 0;
  int64_t accepted = 0;
};

// News of one choice. Each of a request's n choices ends with exactly one update that has `finish`.
struct Update {
  RequestId request = 0;
  int choice = 0;
  std::vector<ScoredToken> tokens;  // New since this choice's last update.
  // Positions from max(prompt_start, 1) on. Only in the first update of choice 0, which is then the
  // first of the request, and only if the whole prompt was run.
  std::vector<ScoredToken> prompt_scores;
  int cached_tokens = 0;     // Of the prompt, found in the prefix cache.
  double queue_seconds = 0;  // From submission to the request's first step.
  DraftCounts drafts;        // Since the choice began.
  std::optional<Finish> finish;
  // With `finish`, if it was asked for, the whole prompt was run and nothing failed. It has a row
  // for each token of the prompt and the output but the last.
  std::optional<Trace> trace;
  std::string weight_version;  // Under which `tokens` were drawn.
};

}  // namespace waybill
