#include "server/generation/reply_budget.h"

#include <fmt/format.h>

namespace waybill {
namespace {

constexpr uint64_t kIdsPerScore = 8;

uint64_t PromptCost(const JobItem& item) {
  const LogprobOptions& logprobs = item.request.logprobs;
  const uint64_t tokens = item.request.prompt.size();
  const uint64_t scored = tokens - logprobs.prompt_start.value_or(tokens);
  const uint64_t scores = scored * (1 + logprobs.prompt_top + logprobs.probes.size());
  return scores * kIdsPerScore + (item.repeats_prompt ? tokens : 0);
}

}  // namespace

ReplyBudget::ReplyBudget(uint64_t max_scores, std::span<const JobItem> items)
    : max_scores_(max_scores) {
  for (const JobItem& item : items) {
    taken_ += PromptCost(item) * item.request.n;
    if (taken_ / kIdsPerScore > max_scores_) throw Excess();
  }
}

bool ReplyBudget::Take(std::span<const ScoredToken> tokens) {
  for (const ScoredToken& scored : tokens) {
    const uint64_t scores = 1 + scored.tops.size() + scored.probes.size();
    taken_ += scores * kIdsPerScore + scored.kept_set.size();
  }
  return taken_ / kIdsPerScore <= max_scores_;
}

RequestError ReplyBudget::Excess() const {
  return {"", fmt::format("the reply would hold over {} log-probabilities and ids; ask for fewer, "
                          "lower n, split the batch, or raise --max-reply-scores",
                          max_scores_)};
}

}  // namespace waybill
