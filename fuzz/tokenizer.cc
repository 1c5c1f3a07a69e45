// Parts: a text; tokenizer.json; tokenizer_config.json. With the text alone, the embedded model's
// tokenizer takes it, and must give it back.
#include "text/tokenizer.h"

#include "base/errors.h"
#include "harness.h"
#include "text/utf8.h"

namespace waybill::fuzz {
namespace {

void CheckDecoding(const Tokenizer& tokenizer, std::span<const TokenId> tokens) {
  Detokenizer detokenizer(tokenizer.vocabulary());
  for (const TokenId token : tokens) Require(IsUtf8(detokenizer.Push(token)), "a piece is UTF-8");
  Require(IsUtf8(detokenizer.Finish()), "the last piece is UTF-8");
}

void CheckAnyTokenizer(const Tokenizer& tokenizer, std::string_view bytes) {
  Accepts<RequestError>([&] {
    const std::vector<TokenId> tokens = tokenizer.Encode(RepairUtf8(bytes), true);
    for (const TokenId token : tokens) Require(token >= 0, "every id is a token's");
    CheckDecoding(tokenizer, tokens);
  });
  std::vector<TokenId> any_tokens;
  for (const uint8_t byte : bytes) any_tokens.push_back(byte);
  CheckDecoding(tokenizer, any_tokens);
}

void CheckRoundTrip(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<TokenId> tokens;
  const bool accepted = Accepts<RequestError>([&] { tokens = tokenizer.Encode(text); });
  Require(accepted == IsUtf8(text), "only what is not UTF-8 is refused");
  if (!accepted || text.find("▁") != std::string_view::npos) return;  // That spells a space.
  Require(tokenizer.Decode(tokens, {.skip_special_tokens = false}) == text, "the text comes back");
}

}  // namespace

void Run(std::string_view input) {
  const auto [text, file, config] = Parts<3>(input);
  if (file.empty()) {
    static const Tokenizer kEmbedded("models/sums");
    CheckRoundTrip(kEmbedded, text);
    CheckAnyTokenizer(kEmbedded, text);
    return;
  }
  PutFile("tokenizer.json", file);
  PutFile("tokenizer_config.json", config);
  std::optional<Tokenizer> tokenizer;
  if (Accepts<FileError>([&] { tokenizer.emplace(Folder()); })) CheckAnyTokenizer(*tokenizer, text);
}

}  // namespace waybill::fuzz
