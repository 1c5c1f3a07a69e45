#include "server/generation/choice_text.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace waybill {

ChoiceText::ChoiceText(const Vocabulary& vocabulary, const StopConditions& stop,
                       TextOptions options)
    : vocabulary_(&vocabulary),
      stop_(&stop),
      options_(std::move(options)),
      detokenizer_(vocabulary,
                   {.skip_special_tokens = false, .continues_text = options_.continues_prompt}) {}

std::string ChoiceText::Push(std::span<const ScoredToken> tokens,
                             const std::optional<Finish>& finish) {
  std::string text;
  for (const ScoredToken& scored : tokens) {
    if (finish && &scored == &tokens.back()) {
      if (finish->reason == FinishReason::kStopString) {
        return text + CutAtStopString(scored.token, *finish);
      }
      if (finish->reason == FinishReason::kStopToken && !options_.include_stop) break;
    }
    held_ += Spell(scored.token);
    text += TakeSettled();
  }
  if (finish) text += std::exchange(held_, {}) + detokenizer_.Finish();
  return text;
}

std::string ChoiceText::Spell(TokenId token) {
  const bool skipped = stop_->skip_special_tokens && vocabulary_->IsSpecial(token) &&
                       std::ranges::count(options_.tags, token) == 0;
  return skipped ? "" : detokenizer_.Push(token);
}

std::string ChoiceText::TakeSettled() {
  size_t count = 0;
  while (count < held_.size() && !BeginsStopString(std::string_view(held_).substr(count))) ++count;
  std::string settled = held_.substr(0, count);
  held_.erase(0, count);
  return settled;
}

bool ChoiceText::BeginsStopString(std::string_view text) const {
  const auto next = std::lower_bound(stop_->strings.begin(), stop_->strings.end(), text);
  return next != stop_->strings.end() && next->starts_with(text);
}

std::string ChoiceText::CutAtStopString(TokenId last, const Finish& finish) {
  std::string text = std::exchange(held_, {}) + Spell(last);
  text += detokenizer_.Finish();
  const std::string_view bytes = vocabulary_->Bytes(last);
  const std::string beyond = RepairUtf8(bytes.substr(bytes.size() - finish.bytes_after_stop));
  if (text.ends_with(beyond)) text.resize(text.size() - beyond.size());
  // Decoding can alter the match: it drops a first space, and replaces a broken run of bytes.
  if (!options_.include_stop && text.ends_with(finish.stop_string)) {
    text.resize(text.size() - finish.stop_string.size());
  }
  return text;
}

}  // namespace waybill
