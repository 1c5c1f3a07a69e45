// What every dialect translates a request into, and what it makes its reply from.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/request.h"

namespace waybill {

struct PromptResult {
  std::vector<TokenId> tokens;
  std::vector<ScoredToken> scores;  // As Update::prompt_scores.
  int cached_tokens = 0;
};

struct ChoiceResult {
  int prompt = 0;  // Which of the job's.
  std::vector<ScoredToken> tokens;
  std::string text;              // Only grows: what may become a stop string is not in it yet.
  std::optional<Finish> finish;  // Set once its trace is stored. Never kError.
};

// Everything so far. Choice c of prompt p has the index p * n + c.
struct Results {
  std::vector<PromptResult> prompts;
  std::vector<ChoiceResult> choices;
};

// The part of one choice that the client does not have yet.
struct ChoiceNews {
  int index = 0;
  bool first = true;
  std::span<const ScoredToken> tokens;
  std::string_view text;
};

// A dialect's reply to one request, as JSON. Calls come one at a time.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  // The reply to a request that is not streamed.
  virtual std::string Whole(const Results& results) = 0;

  // One event of a stream. It is the choice's last if the choice has a `finish`.
  virtual std::string Event(const Results& results, const ChoiceNews& news) = 0;
  // The events between the last choice's last and "[DONE]".
  virtual std::vector<std::string> ClosingEvents(const Results& results) = 0;
};

struct TextOptions {
  bool continues_prompt = false;  // As DecodeOptions::continues_text.
  bool include_stop = false;      // Keeps the stop string or stop token in the text.
};

struct Job {
  std::vector<std::vector<TokenId>> prompts;
  Request settings;  // For each of the prompts. Its own is empty.
  TextOptions text;
  std::string rollout_id;     // Under which the traces are stored.
  std::string rollout_field;  // Where that id came from.
  std::unique_ptr<ReplyFormat> format;
};

}  // namespace waybill
