#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "text/detokenizer.h"
#include "text/vocabulary.h"

namespace waybill {

namespace bpe {
struct Pipeline;
}  // namespace bpe

// A byte-pair tokenizer that gives the ids and text of Hugging Face `tokenizers`. Immutable, so any
// number of threads may use one; copies share their tables.
class Tokenizer {
 public:
  // Reads the folder's tokenizer.json, or else SentencePiece's tokenizer.model, and the files that
  // add to it. Throws FileError, which names any part that is not supported.
  explicit Tokenizer(const std::filesystem::path& folder);

  // `add_special_tokens` adds what the file's post-processor does, such as a BOS. Leave it off for
  // a rendered chat, whose template writes its own. Throws RequestError unless `text` is UTF-8.
  std::vector<TokenId> Encode(std::string_view text, bool add_special_tokens = false) const;

  // Valid UTF-8 for any ids. A Detokenizer gives the same text in pieces.
  std::string Decode(std::span<const TokenId> tokens, DecodeOptions options = {}) const;

  // Lives as long as any copy of this tokenizer.
  const Vocabulary& vocabulary() const;

  // The `eos_token` of tokenizer_config.json.
  std::optional<TokenId> eos_token() const;

 private:
  std::shared_ptr<const bpe::Pipeline> pipeline_;
};

}  // namespace waybill
