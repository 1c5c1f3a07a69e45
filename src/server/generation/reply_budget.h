#pragma once

#include <cstdint>
#include <span>

#include "base/errors.h"
#include "server/generation/job.h"

namespace waybill {

// Bounds one reply's log-probabilities and ids, of which a tiny request can ask for billions. A
// score is one log-probability, or eight ids that have none.
class ReplyBudget {
 public:
  // Takes what the reply will say of the prompts, once for each choice. Throws RequestError if that
  // is too much.
  ReplyBudget(uint64_t max_scores, std::span<const JobItem> items);

  // Outputs are counted as they come, since few reach their `max_tokens`. False once it is spent.
  bool Take(std::span<const ScoredToken> tokens);
  RequestError Excess() const;

 private:
  uint64_t max_scores_;
  uint64_t taken_ = 0;  // In ids.
};

}  // namespace waybill
