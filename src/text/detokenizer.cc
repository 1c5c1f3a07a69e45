#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace waybill {

Detokenizer::Detokenizer(const Vocabulary& vocabulary, DecodeOptions options)
    : vocabulary_(&vocabulary),
      skip_special_tokens_(options.skip_special_tokens),
      spaces_to_drop_(options.continues_text ? 0 : vocabulary.prefix_spaces()) {}

std::string Detokenizer::Push(TokenId token) {
  const std::string_view bytes = vocabulary_->Bytes(token);
  if (bytes.empty() || (skip_special_tokens_ && vocabulary_->IsSpecial(token))) return {};
  if (vocabulary_->IsFallbackByte(token)) {
    fallback_run_ += bytes;
    return {};
  }
  unfinished_ += bytes;
  const size_t settled = unfinished_.size() - UnfinishedUtf8Length(unfinished_);
  std::string text = TakeFallbackRun();
  text += RepairUtf8(std::string_view(unfinished_).substr(0, settled));
  unfinished_.erase(0, settled);
  return WithoutPrefixSpaces(std::move(text));
}

std::string Detokenizer::Finish() {
  return WithoutPrefixSpaces(TakeFallbackRun() + RepairUtf8(std::exchange(unfinished_, {})));
}

std::string Detokenizer::TakeFallbackRun() {
  std::string run = std::exchange(fallback_run_, {});
  if (IsUtf8(run)) return run;
  std::string replaced;
  for (size_t i = 0; i < run.size(); ++i) replaced += kReplacementCharacter;
  return replaced;
}

std::string Detokenizer::WithoutPrefixSpaces(std::string text) {
  const size_t leading = std::min(text.find_first_not_of(' '), text.size());
  const int dropped = static_cast<int>(std::min<size_t>(leading, spaces_to_drop_));
  text.erase(0, dropped);
  spaces_to_drop_ = text.empty() ? spaces_to_drop_ - dropped : 0;
  return text;
}

}  // namespace waybill
