#pragma once

#include <optional>
#include <span>
#include <string>

#include "scheduler/request.h"
#include "server/generation/job.h"
#include "text/detokenizer.h"

namespace waybill {

// One choice's text, without its stop. It gives out nothing that a stop string could take back, and
// the same pieces however the tokens are grouped, so a stream joins to the unstreamed text.
class ChoiceText {
 public:
  // Requires that `stop.strings` is sorted. `vocabulary` and `stop` must outlive this.
  ChoiceText(const Vocabulary& vocabulary, const StopConditions& stop, TextOptions options);

  // The text that these tokens settle. A stop comes in the same call as the token that made it.
  std::string Push(std::span<const ScoredToken> tokens, const std::optional<Finish>& finish);

 private:
  std::string Spell(TokenId token);
  std::string TakeSettled();
  bool BeginsStopString(std::string_view text) const;
  std::string CutAtStopString(TokenId last, const Finish& finish);

  const Vocabulary* vocabulary_;
  const StopConditions* stop_;
  TextOptions options_;
  Detokenizer detokenizer_;
  std::string held_;
};

}  // namespace waybill
