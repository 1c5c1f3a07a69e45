// What every dialect translates a request into, and what it makes its reply from.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "replay/rollout.h"
#include "scheduler/request.h"

namespace waybill {

struct TextOptions {
  bool continues_prompt = false;  // As DecodeOptions::continues_text.
  bool include_stop = false;      // Keeps the stop string or stop token in the text.
  std::vector<TokenId> tags;      // Special tokens that it always keeps, for a parser.
};

struct RolloutName {
  std::string id;
  std::string field;  // Where the id came from.
};

// One prompt of a batch, and all that is asked of it.
struct JobItem {
  std::string id;  // By which the client knows it. Items may share one.
  // Its `trace` says whether the reply holds traces. Storing them is the generator's business.
  Request request;
  int trace_start = 0;          // The first row that the reply holds.
  bool logprobs = false;        // Whether the reply holds those of the new tokens.
  bool repeats_prompt = false;  // Whether each choice holds the prompt's ids or text.
  TextOptions text;
  // Names the stored traces. Choices that share a name are numbered in their order.
  RolloutName rollout;
};

struct PromptResult {
  const std::vector<TokenId>& tokens() const { return item.request.prompt; }

  JobItem item;
  std::vector<ScoredToken> scores;  // As Update::prompt_scores.
  int cached_tokens = 0;
};

struct ChoiceResult {
  int prompt = 0;  // Which of the job's.
  std::vector<ScoredToken> tokens;
  std::string text;              // Only grows: what may become a stop string is not in it yet.
  std::optional<Finish> finish;  // Set once its trace is stored. Never kError.
  // By the time of `finish`, if the item asks for it and its whole prompt was run.
  std::optional<Trace> trace;
  DraftCounts drafts;
  std::vector<WeightVersionSpan> weight_versions;  // They cover `tokens`.
  std::string weight_version;                      // Of its last token, or else of its last news.
};

// Everything so far. The choices of one prompt are adjacent, and follow the prompts' order.
struct Results {
  const PromptResult& PromptOf(int choice) const { return prompts[choices[choice].prompt]; }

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

// A dialect's reply to one request, as JSON. Calls come one at a time, and one that throws fails
// the request.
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

// A request's prompts. A batch multiplies what a small body asks for, so its size is bounded.
class Batch {
 public:
  // Throws RequestError if the item makes the batch too large.
  void Add(JobItem item);

  std::span<JobItem> items() { return items_; }
  size_t choices() const { return choices_; }

 private:
  std::vector<JobItem> items_;
  size_t choices_ = 0;
  size_t settings_bytes_ = 0;
  size_t prompt_trace_rows_ = 0;
};

struct Job {
  Batch batch;  // Of at least one item.
  bool stream = false;
  std::unique_ptr<ReplyFormat> format;
};

}  // namespace waybill
