#include "scheduler/sequence.h"

#include <algorithm>
#include <utility>

namespace waybill {

Sequence::Sequence(ScheduledJob& job, int choice, RouteRecord routes, int context,
                   const SpeculationOptions& speculation)
    : job_(&job),
      choice_(choice),
      context_(context),
      speculation_(&speculation),
      tokens_(job.request.prompt),
      routes_(std::move(routes)),
      edits_(job.request),
      ngrams_(speculation.min_ngram, speculation.max_ngram),
      next_scored_(choice == 0 ? *job.request.logprobs.prompt_start : size()) {}

int Sequence::FirstWantedPosition() const { return (prompt_has_run_ ? size() : next_scored_) - 1; }

void Sequence::SettleDrafts(int count) {
  std::vector<TokenId>& drafts = residence_.drafts;
  count = std::min(count, tokens_left() - 1);
  if (speculation_->proposer) {
    drafts = speculation_->proposer(tokens_, choice_);
  } else if (speculation_->model_drafts < speculation_->drafts) {
    ngrams_.Extend(tokens_, drafts, count);
  }
  if (std::ssize(drafts) > count) drafts.resize(count);
}

void Sequence::AddPromptScore(ScoredToken score) {
  unsent_prompt_scores_.push_back(std::move(score));
  ++next_scored_;
}

void Sequence::Accept(ScoredToken drawn, const Vocabulary* vocabulary) {
  prompt_has_run_ = true;
  tokens_.push_back(drawn.token);
  edits_.Add(drawn.token);
  finish_ = FindEnding(drawn.token, vocabulary);
  unsent_tokens_.push_back(std::move(drawn));
}

void Sequence::FinishWithoutOutput() {
  prompt_has_run_ = true;
  finish_ = Finish{.reason = FinishReason::kLength};
}

std::optional<Finish> Sequence::FindEnding(TokenId token, const Vocabulary* vocabulary) {
  const StopConditions& stop = request().stop;
  if (std::ranges::binary_search(stop.token_ids, token)) {
    return Finish{.reason = FinishReason::kStopToken, .stop_token = token};
  }
  const StopStrings& strings = request().stop_strings;
  if (!strings.empty() && !(stop.skip_special_tokens && vocabulary->IsSpecial(token))) {
    const auto match = strings.Advance(stop_state_, vocabulary->Bytes(token));
    if (match && generated() >= stop.min_tokens) {
      return Finish{.reason = FinishReason::kStopString,
                    .stop_string = std::string(match->string),
                    .bytes_after_stop = match->bytes_after};
    }
  }
  if (generated() == *stop.max_tokens) return Finish{.reason = FinishReason::kLength};
  return std::nullopt;
}

bool Sequence::HasUpdate() const {
  // Unstreamed tokens go on in lots, so that their recipient can bound what a request amasses.
  constexpr size_t kLot = 256;
  const bool at_once = request().stream || generated() == 1;
  return finished() || unsent_tokens_.size() >= (at_once ? 1 : kLot);
}

Update Sequence::TakeUpdate() {
  Update update{.request = job_->id,
                .choice = choice_,
                .tokens = std::exchange(unsent_tokens_, {}),
                .cached_tokens = job_->cached_tokens.value_or(0),
                .drafts = draft_counts_,
                .finish = finish_};
  if (!prompt_has_run_) return update;
  update.prompt_scores = std::exchange(unsent_prompt_scores_, {});
  if (finished() && finish_->reason != FinishReason::kError && request().trace) {
    update.trace = routes_.TakePrefix(size() - 1);
  }
  return update;
}

}  // namespace waybill
