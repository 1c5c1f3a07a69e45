#include "scheduler/logit_edits.h"

#include <algorithm>
#include <limits>

namespace waybill {

LogitEdits::LogitEdits(const CheckedRequest& request) : request_(&request) {
  if (request.sampling.repetition_penalty != 1) {
    for (TokenId token : request.prompt) EntryOf(token).in_prompt = true;
  }
  for (const auto& [token, bias] : request.sampling.logit_bias) EntryOf(token).bias = bias;
  if (request.stop.min_tokens > 0) {
    for (TokenId token : request.stop.token_ids) EntryOf(token).stops = true;
  }
  for (const auto& [token, entry] : entries_) edits_[entry.index] = EditOf(token, entry, 0);
}

void LogitEdits::Add(TokenId token) {
  const auto rewrite = [&](TokenId id) {
    const Entry& entry = entries_.at(id);
    edits_[entry.index] = EditOf(id, entry, drawn_);
  };
  if (++drawn_ == request_->stop.min_tokens) {
    std::ranges::for_each(request_->stop.token_ids, rewrite);
  }
  if (!penalizes()) return;
  ++EntryOf(token).times_drawn;
  rewrite(token);
}

void LogitEdits::AppendTo(std::vector<LogitEdit>& list, std::span<const TokenId> drafts) const {
  const size_t first = list.size();
  list.insert(list.end(), edits_.begin(), edits_.end());
  const int drawn = drawn_ + static_cast<int>(drafts.size());
  const auto rewrite = [&](TokenId token) {
    const auto known = entries_.find(token);
    Entry entry = known == entries_.end() ? Entry() : known->second;
    if (penalizes()) entry.times_drawn += static_cast<int>(std::ranges::count(drafts, token));
    (known == entries_.end() ? list.emplace_back() : list[first + entry.index]) =
        EditOf(token, entry, drawn);
  };
  if (const int least = request_->stop.min_tokens; drawn_ < least && drawn >= least) {
    std::ranges::for_each(request_->stop.token_ids, rewrite);
  }
  if (!penalizes()) return;
  for (auto draft = drafts.begin(); draft != drafts.end(); ++draft) {
    if (std::find(drafts.begin(), draft, *draft) == draft) rewrite(*draft);
  }
}

bool LogitEdits::penalizes() const {
  const SamplingParams& sampling = request_->sampling;
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

LogitEdits::Entry& LogitEdits::EntryOf(TokenId token) {
  const auto [place, added] =
      entries_.try_emplace(token, Entry{.index = static_cast<int>(edits_.size())});
  if (added) edits_.emplace_back();
  return place->second;
}

LogitEdit LogitEdits::EditOf(TokenId token, const Entry& entry, int drawn) const {
  const SamplingParams& sampling = request_->sampling;
  LogitEdit edit{.token = token, .bias = entry.bias};
  if (entry.in_prompt || entry.times_drawn > 0) edit.penalty = sampling.repetition_penalty;
  if (entry.times_drawn > 0) {
    edit.bias -= sampling.presence_penalty + sampling.frequency_penalty * entry.times_drawn;
  }
  if (entry.stops && drawn < request_->stop.min_tokens) {
    edit.bias = -std::numeric_limits<float>::infinity();
  }
  return edit;
}

}  // namespace waybill
