#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "server/generation/job.h"
#include "server/json/writer.h"
#include "text/vocabulary.h"

namespace waybill {

// The three forms of log-probabilities.
class LogprobWriter {
 public:
  // With `as_ids`, or an empty vocabulary, a token reads "token_id:<id>".
  LogprobWriter(const Vocabulary& vocabulary, bool as_ids)
      : vocabulary_(vocabulary), as_ids_(as_ids || vocabulary.size() == 0) {}

  // {"content": [{"token", "logprob", "bytes", "top_logprobs"}]}, and "token_id" with `as_ids`.
  void WriteChat(JsonWriter& json, std::span<const ScoredToken> tokens) const;

  // {"tokens", "token_logprobs", "top_logprobs", "text_offset"}, of the prompt `echoed`, if any,
  // and then of `tokens`. `offset` counts the characters of the tokens' names from call to call.
  void WriteCompletion(JsonWriter& json, const PromptResult* echoed,
                       std::span<const ScoredToken> tokens, int top, int64_t& offset) const;

  // [null, {"<id>": {"logprob", "rank", "decoded_token"}}, ...], the prompt's own token first.
  void WritePrompt(JsonWriter& json, const PromptResult& prompt, int top) const;

 private:
  std::string Name(TokenId token) const;
  void WriteChatFields(JsonWriter& json, TokenLogprob entry) const;
  void WriteTopsByName(JsonWriter& json, const ScoredToken& scored, int top) const;
  void WriteRanked(JsonWriter& json, TokenLogprob entry, int rank) const;

  const Vocabulary& vocabulary_;
  bool as_ids_;
};

}  // namespace waybill
