#include "text/bpe/pipeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/errors.h"
#include "base/files.h"
#include "base/json_integer.h"
#include "text/bpe/byte_spelling.h"
#include "text/bpe/nfc.h"
#include "text/settings_files.h"

namespace waybill::bpe {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxSteps = 64;
// With those of Unicode 17, which `tokenizers` knows in Digits though not in patterns.
constexpr std::string_view kDigit = R"([\p{N}\x{11de0}-\x{11de9}\x{16ff4}-\x{16ff6}])";
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Files write an unused field as null or leave it out.
const Json& Optional(const Json& object, const char* key) {
  static const Json absent;
  return object.contains(key) ? object[key] : absent;
}

const std::string& Text(const Json& value) { return value.get_ref<const std::string&>(); }
const std::string& Type(const Json& step) { return Text(step.at("type")); }

[[noreturn]] void Refuse(std::string_view what, std::string_view supported) {
  throw FileError(fmt::format("{} is not supported; waybill has {}", what, supported));
}

// The steps of a section, with each Sequence replaced by those it lists under `key`.
std::vector<const Json*> Steps(const Json& section, const char* key) {
  std::vector<const Json*> steps;
  if (!section.is_null()) steps.push_back(&section);
  for (size_t i = 0; i < steps.size();) {
    if (Type(*steps[i]) != "Sequence") {
      ++i;
      continue;
    }
    const Json& inner = steps[i]->at(key);
    if (steps.size() + inner.size() > kMaxSteps) Refuse("so long a Sequence", "up to 63 steps");
    auto at = steps.erase(steps.begin() + i);
    for (const Json& step : inner) at = steps.insert(at, &step) + 1;
  }
  return steps;
}

Regex ReadPattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("String") ? Regex::Literal(Text(pattern["String"]))
                                    : Regex(Text(pattern.at("Regex")));
}

Normalizer Replacing(Regex pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](std::string_view text) {
    return pattern.Replace(text, content);
  };
}

Normalizer ReadNormalizer(const Json& step) {
  if (Type(step) == "NFC") return Nfc;
  if (Type(step) == "Replace") return Replacing(ReadPattern(step), Text(step.at("content")));
  if (Type(step) != "Prepend") Refuse(Type(step), "NFC, Prepend and Replace");
  return [prefix = Text(step.at("prepend"))](std::string_view text) {
    return text.empty() ? std::string() : prefix + std::string(text);
  };
}

Keep ReadSplitBehavior(const Json& step) {
  const std::string& behavior = Text(step.at("behavior"));
  if (behavior == "Isolated") return Keep::kAll;
  if (behavior != "Removed") Refuse("the Split behavior " + behavior, "Isolated and Removed");
  return step.value("invert", false) ? Keep::kMatches : Keep::kGaps;
}

void ReadMetaspace(const Json& step, std::vector<PreTokenizer>& steps) {
  const std::string& mark = Text(step.at("replacement"));
  if (mark != "▁") Refuse("the Metaspace replacement " + mark, "▁");
  steps.push_back(Respell(Replacing(Regex::Literal(" "), mark)));
  const std::string scheme = step.value("prepend_scheme", "always");
  if (scheme != "never" && step.value("add_prefix_space", true)) {
    steps.push_back(EnsurePrefix(mark, /*only_at_start=*/scheme == "first"));
  }
  if (step.value("split", true)) steps.push_back(SplitOn(Regex("▁[^▁]*")));
}

void ReadPreTokenizer(const Json& step, std::vector<PreTokenizer>& steps) {
  if (Type(step) == "Split") {
    steps.push_back(SplitOn(ReadPattern(step), ReadSplitBehavior(step)));
  } else if (Type(step) == "Digits") {
    const char* repeat = step.value("individual_digits", false) ? "" : "+";
    steps.push_back(SplitOn(Regex(std::string(kDigit) + repeat)));
  } else if (Type(step) == "ByteLevel") {
    if (step.value("add_prefix_space", true)) steps.push_back(EnsurePrefix(" "));
    if (step.value("use_regex", true)) steps.push_back(SplitOn(Regex(kGpt2Words)));
    steps.push_back(Respell(SpellByteLevel));
  } else if (Type(step) == "Metaspace") {
    ReadMetaspace(step, steps);
  } else {
    Refuse(Type(step), "ByteLevel, Digits, Metaspace and Split");
  }
}

TokenId ReadId(const Json& value) {
  const auto id = IntegerOf<int64_t>(value);
  if (id >= 0 && id < kMaxTokens) return static_cast<TokenId>(id);
  Refuse(fmt::format("the token id {}", id), fmt::format("ids from 0 to {}", kMaxTokens - 1));
}

// Reads tokenizer.json, section by section.
class Reader {
 public:
  explicit Reader(std::filesystem::path path)
      : path_(std::move(path)), file_(ReadJsonFile(path_)) {}

  Pipeline Read(const std::string& eos_token) && {
    ReadSection("normalizer", &Reader::ReadNormalizers);
    ReadSection("pre_tokenizer", &Reader::ReadPreTokenizers);
    ReadSection("model", &Reader::ReadModel);
    ReadSection("added_tokens", &Reader::ReadAddedTokens);
    ReadSection("post_processor", &Reader::ReadPostProcessors);
    ReadSection("decoder", &Reader::ReadDecoders);
    if (const TokenId id = Find(eos_token); id != kNoToken) pipeline_.eos_token = id;
    return std::move(pipeline_);
  }

 private:
  void ReadSection(const char* name, void (Reader::*read)(const Json&)) {
    try {
      (this->*read)(Optional(file_, name));
    } catch (const FileError& error) {
      throw FileError(fmt::format("{}, in \"{}\": {}", path_.string(), name, error.what()));
    } catch (const Json::exception& error) {
      throw FileError(fmt::format("{} has a malformed \"{}\" ({}); mend it or download it again",
                                  path_.string(), name, error.what()));
    }
  }

  void ReadNormalizers(const Json& section) {
    for (const Json* step : Steps(section, "normalizers")) {
      pipeline_.normalizers.push_back(ReadNormalizer(*step));
    }
  }

  void ReadPreTokenizers(const Json& section) {
    for (const Json* step : Steps(section, "pretokenizers")) {
      ReadPreTokenizer(*step, pipeline_.pre_tokenizers);
    }
  }

  void ReadModel(const Json& model) {
    if (const std::string type = model.value("type", "BPE"); type != "BPE") Refuse(type, "BPE");
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      const Json& value = Optional(model, key);
      const bool unused = value.is_string() ? Text(value).empty() : value.is_null() || value == 0;
      if (!unused) Refuse(key, "plain BPE");
    }
    for (const auto& [spelling, value] : model.at("vocab").get_ref<const Json::object_t&>()) {
      const TokenId id = ReadId(value);
      pipeline_.merges.AddToken(spelling, id);
      Token(id).bytes = spelling;
    }
    next_added_id_ = static_cast<TokenId>(model["vocab"].size());
    for (const Json& merge : model.at("merges")) ReadMerge(merge);
    const Json& unknown = Optional(model, "unk_token");
    pipeline_.merge_options = {.ignore_merges = Optional(model, "ignore_merges") == true,
                               .byte_fallback = Optional(model, "byte_fallback") == true,
                               .unknown = unknown.is_null() ? kNoToken : Find(Text(unknown)),
                               .fuse_unknown = Optional(model, "fuse_unk") == true};
  }

  // Either ["a", "b"] or "a b".
  void ReadMerge(const Json& merge) {
    if (merge.is_array()) {
      pipeline_.merges.AddMerge(Text(merge.at(0)), Text(merge.at(1)));
      return;
    }
    const std::string_view pair = Text(merge);
    const size_t space = pair.find(' ');
    if (space == std::string_view::npos) {
      throw FileError(fmt::format("the merge {:?} is not two tokens and a space", pair));
    }
    pipeline_.merges.AddMerge(pair.substr(0, space), pair.substr(space + 1));
  }

  // Like `tokenizers`, numbers new tokens in order, whatever ids the file gives them.
  void ReadAddedTokens(const Json& section) {
    for (const Json& entry : section) {
      const std::string& content = Text(entry.at("content"));
      if (content.empty()) continue;
      const TokenId known = Find(content);
      const AddedToken token = {.id = known != kNoToken ? known : next_added_id_,
                                .lstrip = entry.value("lstrip", false),
                                .rstrip = entry.value("rstrip", false),
                                .single_word = entry.value("single_word", false)};
      next_added_id_ = std::max(next_added_id_, token.id + 1);
      added_ids_[content] = token.id;
      const bool normalized = entry.value("normalized", false);
      const std::string spelling = normalized ? pipeline_.Normalize(content) : content;
      (normalized ? pipeline_.normalized_tokens : pipeline_.verbatim_tokens).Add(spelling, token);
      Token(token.id) = {.bytes = spelling,
                         .special = entry.value("special", false) && spelling == content};
    }
  }

  void ReadPostProcessors(const Json& section) {
    for (const Json* step : Steps(section, "processors")) {
      if (Type(*step) == "ByteLevel") continue;  // It changes only offsets.
      if (Type(*step) != "TemplateProcessing") {
        Refuse(Type(*step), "ByteLevel and TemplateProcessing");
      }
      ReadTemplate(*step);
    }
  }

  void ReadTemplate(const Json& step) {
    std::vector<TokenId> prefix;
    std::vector<TokenId>* side = &prefix;
    for (const Json& piece : step.at("single")) {
      if (piece.contains("Sequence")) {
        side = &pipeline_.special_suffix;
        continue;
      }
      const std::string& name = Text(piece.at("SpecialToken").at("id"));
      for (const Json& id : step.at("special_tokens").at(name).at("ids")) {
        side->push_back(ReadId(id));
      }
    }
    pipeline_.special_prefix.insert(pipeline_.special_prefix.begin(), prefix.begin(), prefix.end());
  }

  // Applies each decoder to every spelling, which leaves the token's bytes.
  void ReadDecoders(const Json& section) {
    constexpr std::string_view kSupported =
        "ByteLevel, or in this order Replace, ByteFallback, Fuse and a Strip of leading spaces";
    if (section.is_null()) Refuse("having none", kSupported);
    bool are_text = true;  // Tokens are still apart, and valid UTF-8.
    bool are_fused = false;
    int prefix_spaces = 0;
    for (const Json* step : Steps(section, "decoders")) {
      const std::string& type = Type(*step);
      if (type == "Replace" && are_text) {
        RespellTokens(Replacing(ReadPattern(*step), Text(step->at("content"))));
      } else if (type == "ByteLevel" && std::exchange(are_text, false)) {
        RespellTokens(
            [](std::string_view text) { return ReadByteLevel(text).value_or(std::string(text)); });
      } else if (type == "ByteFallback" && std::exchange(are_text, false)) {
        ReadFallbackBytes();
      } else if (type == "Fuse") {
        are_text = false;
        are_fused = true;
      } else if (type == "Strip" && are_fused && step->at("content") == " " &&
                 step->at("stop") == 0) {
        prefix_spaces += IntegerOf<uint8_t>(step->at("start"));
      } else {
        Refuse("this use of " + type, kSupported);
      }
    }
    pipeline_.vocabulary = Vocabulary(std::move(tokens_), prefix_spaces);
  }

  void RespellTokens(const Normalizer& spell) {
    for (Vocabulary::Token& token : tokens_) {
      if (!token.bytes.empty()) token.bytes = spell(token.bytes);  // Ids may leave wide gaps.
    }
  }

  void ReadFallbackBytes() {
    for (Vocabulary::Token& token : tokens_) {
      if (const std::optional<uint8_t> byte = ReadFallbackByte(token.bytes)) {
        token.bytes.assign(1, static_cast<char>(*byte));
        token.fallback_byte = true;
      }
    }
  }

  TokenId Find(const std::string& content) const {
    const auto added = added_ids_.find(content);
    return added != added_ids_.end() ? added->second : pipeline_.merges.FindToken(content);
  }

  Vocabulary::Token& Token(TokenId id) {
    if (id >= std::ssize(tokens_)) tokens_.resize(id + 1);
    return tokens_[id];
  }

  std::filesystem::path path_;
  Json file_;
  Pipeline pipeline_;
  std::vector<Vocabulary::Token> tokens_;
  std::map<std::string, TokenId> added_ids_;
  TokenId next_added_id_ = 0;
};

// Empty if there is none.
std::string ReadEosToken(const std::filesystem::path& path) {
  return TokenText(ReadJsonIfPresent(path)["eos_token"]).value_or("");
}

}  // namespace

Pipeline ReadPipeline(const std::filesystem::path& folder) {
  return Reader(folder / "tokenizer.json").Read(ReadEosToken(folder / "tokenizer_config.json"));
}

}  // namespace waybill::bpe
