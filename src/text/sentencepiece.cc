#include "text/sentencepiece.h"

#include <fmt/format.h>
#include <sentencepiece_processor.h>

#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/files.h"
#include "base/json_integer.h"
#include "text/bpe/byte_spelling.h"
#include "text/settings_files.h"
#include "text/utf8.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using sentencepiece::SentencePieceProcessor;

constexpr std::string_view kSpaceMark = "▁";

std::shared_ptr<const SentencePieceProcessor> LoadModel(const fs::path& path) {
  const std::string bytes = ReadTextFile(path);
  auto model = std::make_shared<SentencePieceProcessor>();
  if (model->LoadFromSerializedProto(bytes).ok()) return model;
  throw FileError(fmt::format("{} is not a SentencePiece model; download it again", path.string()));
}

std::string ContentOf(const Json& token) { return TokenText(token).value_or(""); }

class Reader {
 public:
  explicit Reader(const fs::path& path) : model_(LoadModel(path)) {
    const bpe::Regex mark = bpe::Regex::Literal(kSpaceMark);
    for (int id = 0; id < model_->GetPieceSize(); ++id) {
      const std::string& piece = model_->IdToPiece(id);
      const std::optional<uint8_t> byte = bpe::ReadFallbackByte(piece);
      if (model_->IsByte(id) && byte) {
        tokens_.push_back({.bytes = {static_cast<char>(*byte)}, .fallback_byte = true});
      } else {
        tokens_.push_back(
            {mark.Replace(RepairUtf8(piece), " "), model_->IsControl(id) || model_->IsUnknown(id)});
      }
    }
    for (const int id : {model_->bos_id(), model_->eos_id(), model_->unk_id()}) {
      if (id >= 0) MarkSpecial(model_->IdToPiece(id));
    }
  }

  bpe::Pipeline Read(const Json& added, Json config, const Json& special) && {
    for (const auto& [content, id] : added.items()) {
      Add(content, {.id = IntegerOf<TokenId>(id)}, false);
    }
    for (const auto& [id, token] : config["added_tokens_decoder"].items()) {
      Add(ContentOf(token),
          {IntegerOf<TokenId>(Json::parse(id)), token.value("lstrip", false),
           token.value("rstrip", false), token.value("single_word", false)},
          token.value("special", false));
    }
    config.update(special);
    for (const auto& [key, value] : config.items()) {
      if (key.ends_with("_token")) MarkSpecial(ContentOf(value));
      if (!key.ends_with("_special_tokens")) continue;
      for (const Json& token : value) MarkSpecial(ContentOf(token));
    }

    bpe::Pipeline pipeline;
    for (const auto& [content, token] : added_) pipeline.verbatim_tokens.Add(content, token);
    pipeline.encode_text = [model = model_](std::string_view text) {
      return model->EncodeAsIds(text);
    };
    const TokenId bos = Find(ContentOf(config["bos_token"]), model_->bos_id());
    if (config["add_bos_token"] == true && bos >= 0) pipeline.special_prefix = {bos};
    const TokenId eos = Find(ContentOf(config["eos_token"]), model_->eos_id());
    if (eos >= 0) pipeline.eos_token = eos;
    const bool adds_space = model_->Normalize("a").starts_with(kSpaceMark);
    pipeline.vocabulary = Vocabulary(std::move(tokens_), adds_space ? 1 : 0);
    return pipeline;
  }

 private:
  TokenId Find(const std::string& content, TokenId fallback = kNoToken) const {
    if (const auto added = added_.find(content); added != added_.end()) return added->second.id;
    const int id = model_->PieceToId(content);
    return model_->IdToPiece(id) == content ? id : fallback;
  }

  void Add(const std::string& content, const bpe::AddedToken& token, bool special) {
    if (token.id < 0 || token.id >= bpe::kMaxTokens) {
      throw FileError(fmt::format("{:.80?} has the id {}", content, token.id));
    }
    if (content.empty()) return;
    if (token.id >= std::ssize(tokens_)) tokens_.resize(token.id + 1);
    tokens_[token.id] = {content, special || tokens_[token.id].special};
    added_[content] = token;
  }

  void MarkSpecial(const std::string& content) {
    const TokenId id = Find(content);
    if (id == kNoToken) return;
    tokens_[id] = {content, true};
    added_.emplace(content, bpe::AddedToken{.id = id});
  }

  std::shared_ptr<const SentencePieceProcessor> model_;
  std::vector<Vocabulary::Token> tokens_;
  std::map<std::string, bpe::AddedToken> added_;
};

}  // namespace

bpe::Pipeline ReadSentencePiece(const fs::path& folder) {
  Reader reader(folder / "tokenizer.model");
  const Json added = ReadJsonIfPresent(folder / "added_tokens.json");
  const Json config = ReadJsonIfPresent(folder / "tokenizer_config.json");
  const Json special = ReadJsonIfPresent(folder / "special_tokens_map.json");
  try {
    return std::move(reader).Read(added, config, special);
  } catch (const std::exception& error) {
    throw FileError(
        fmt::format("{}: added_tokens.json or tokenizer_config.json lists a malformed token ({}); "
                    "mend it or download it again",
                    folder.string(), error.what()));
  }
}

}  // namespace waybill
