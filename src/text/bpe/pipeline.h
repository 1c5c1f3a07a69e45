#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/merges.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/vocabulary.h"

namespace waybill::bpe {

constexpr int64_t kMaxTokens = 1 << 22;

using Normalizer = std::function<std::string(std::string_view)>;

// What a tokenizer's files describe, in the order in which encoding uses it.
struct Pipeline {
  AddedTokens verbatim_tokens;
  // SentencePiece, which if set takes the place of the next five.
  std::function<std::vector<TokenId>(std::string_view)> encode_text;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  MergeTable merges;
  MergeOptions merge_options;
  std::vector<TokenId> special_prefix;
  std::vector<TokenId> special_suffix;

  Vocabulary vocabulary;
  std::optional<TokenId> eos_token;

  std::string Normalize(std::string_view text) const {
    std::string normalized(text);
    for (const Normalizer& step : normalizers) normalized = step(normalized);
    return normalized;
  }
};

// Throws FileError.
Pipeline ReadPipeline(const std::filesystem::path& folder);

}  // namespace waybill::bpe
