#include "scheduler/logit_edits.h"

#include <limits>

namespace waybill {

LogitEdits::LogitEdits(const CheckedRequest& request) : request_(&request) {
  const SamplingParams& sampling = request.sampling;
  if (sampling.repetition_penalty != 1) {
    for (TokenId token : request.prompt) {
      const int index = EntryOf(token).index;
      edits_[index].penalty = sampling.repetition_penalty;
    }
  }
  for (const auto& [token, bias] : sampling.logit_bias) {
    Entry& entry = EntryOf(token);
    entry.bias = bias;
    WriteBias(entry);
  }
  if (request.stop.min_tokens > 0) HoldBackStopTokens(true);
}

void LogitEdits::Add(TokenId token) {
  if (++drawn_ == request_->stop.min_tokens) HoldBackStopTokens(false);
  const SamplingParams& sampling = request_->sampling;
  if (sampling.repetition_penalty == 1 && sampling.presence_penalty == 0 &&
      sampling.frequency_penalty == 0) {
    return;
  }
  Entry& entry = EntryOf(token);
  ++entry.times_drawn;
  edits_[entry.index].penalty = sampling.repetition_penalty;
  WriteBias(entry);
}

LogitEdits::Entry& LogitEdits::EntryOf(TokenId token) {
  const auto [place, added] =
      entries_.try_emplace(token, Entry{.index = static_cast<int>(edits_.size())});
  if (added) edits_.push_back({.token = token});
  return place->second;
}

void LogitEdits::WriteBias(const Entry& entry) {
  const SamplingParams& sampling = request_->sampling;
  float bias = entry.bias;
  if (entry.times_drawn > 0) {
    bias -= sampling.presence_penalty + sampling.frequency_penalty * entry.times_drawn;
  }
  edits_[entry.index].bias = entry.held_back ? -std::numeric_limits<float>::infinity() : bias;
}

void LogitEdits::HoldBackStopTokens(bool held_back) {
  for (TokenId token : request_->stop.token_ids) {
    Entry& entry = EntryOf(token);
    entry.held_back = held_back;
    WriteBias(entry);
  }
}

}  // namespace waybill
