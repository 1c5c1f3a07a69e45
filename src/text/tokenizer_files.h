#pragma once

#include <filesystem>

#include "base/presence.h"

namespace waybill {

enum class TokenizerFile { kNone, kJson, kSentencePiece };

// Which one Tokenizer reads.
inline TokenizerFile FindTokenizerFile(const std::filesystem::path& folder) {
  if (IsPresent(folder / "tokenizer.json")) return TokenizerFile::kJson;
  return IsPresent(folder / "tokenizer.model") ? TokenizerFile::kSentencePiece
                                               : TokenizerFile::kNone;
}

}  // namespace waybill
