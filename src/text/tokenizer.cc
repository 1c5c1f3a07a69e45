#include "text/tokenizer.h"

#include <algorithm>
#include <iterator>

#include "base/errors.h"
#include "text/bpe/pipeline.h"
#include "text/sentencepiece.h"
#include "text/tokenizer_files.h"
#include "text/utf8.h"

namespace waybill {
namespace {

void AppendTokens(const bpe::Pipeline& pipeline, std::string_view text, std::vector<TokenId>& ids) {
  bpe::WordEncoder words(pipeline.merges, pipeline.merge_options);
  const bpe::WordSink encode_word = [&](bpe::Word word) { words.Encode(word.text, ids); };
  pipeline.verbatim_tokens.Encode(text, ids, [&](std::string_view stretch) {
    if (pipeline.encode_text) {
      std::ranges::copy(pipeline.encode_text(stretch), std::back_inserter(ids));
      return;
    }
    const std::string normalized = pipeline.Normalize(stretch);
    pipeline.normalized_tokens.Encode(normalized, ids, [&](std::string_view plain) {
      const bool starts_input = stretch.data() == text.data() && plain.data() == normalized.data();
      bpe::PreTokenize(pipeline.pre_tokenizers, {plain, starts_input}, encode_word);
    });
  });
}

bpe::Pipeline ReadAnyPipeline(const std::filesystem::path& folder) {
  const bool only_model = FindTokenizerFile(folder) == TokenizerFile::kSentencePiece;
  return only_model ? ReadSentencePiece(folder) : bpe::ReadPipeline(folder);
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& folder)
    : pipeline_(std::make_shared<bpe::Pipeline>(ReadAnyPipeline(folder))) {}

std::vector<TokenId> Tokenizer::Encode(std::string_view text, bool add_special_tokens) const {
  if (!IsUtf8(text)) throw RequestError("prompt", "the prompt is not valid UTF-8; convert it");
  std::vector<TokenId> ids;
  if (add_special_tokens) ids = pipeline_->special_prefix;
  AppendTokens(*pipeline_, text, ids);
  if (add_special_tokens) {
    ids.insert(ids.end(), pipeline_->special_suffix.begin(), pipeline_->special_suffix.end());
  }
  return ids;
}

std::string Tokenizer::Decode(std::span<const TokenId> tokens, DecodeOptions options) const {
  Detokenizer detokenizer(vocabulary(), options);
  std::string text;
  for (const TokenId token : tokens) text += detokenizer.Push(token);
  return text + detokenizer.Finish();
}

const Vocabulary& Tokenizer::vocabulary() const { return pipeline_->vocabulary; }

std::optional<TokenId> Tokenizer::eos_token() const { return pipeline_->eos_token; }

}  // namespace waybill
