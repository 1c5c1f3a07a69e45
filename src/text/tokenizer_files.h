#pragma once

#include <filesystem>

namespace waybill {

enum class TokenizerFile { kNone, kJson, kSentencePiece };

// Which one Tokenizer reads. A dangling link counts as present, so that reading it names the fault.
inline TokenizerFile FindTokenizerFile(const std::filesystem::path& folder) {
  if (exists(symlink_status(folder / "tokenizer.json"))) return TokenizerFile::kJson;
  return exists(symlink_status(folder / "tokenizer.model")) ? TokenizerFile::kSentencePiece
                                                            : TokenizerFile::kNone;
}

}  // namespace waybill
