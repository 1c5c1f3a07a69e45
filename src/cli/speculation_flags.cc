#include "cli/speculation_flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/json_text.h"
#include "device/step.h"
#include "quant/scheme.h"

namespace waybill {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kExample = R"({"method": "mtp", "num_speculative_tokens": 1})";
constexpr std::string_view kExact = "waybill accepts a draft only if it is the token that is drawn";

// The keys of --speculative-config. Each is taken once, so those that remain are unknown.
class Keys {
 public:
  explicit Keys(const std::string& text)
      : left_(ParseJsonFlag("--speculative-config", text, kExample)) {}

  bool empty() const { return left_.empty(); }

  std::optional<int> Count(const char* key, int most) {
    if (!Take(key)) return std::nullopt;
    if (!value_.is_number_integer() || value_ < 1 || value_ > most) {
      Refuse(fmt::format("use a whole number from 1 to {}", most));
    }
    return value_.get<int>();
  }

  std::optional<bool> Flag(const char* key) {
    if (!Take(key)) return std::nullopt;
    if (!value_.is_boolean()) Refuse("use true or false");
    return value_.get<bool>();
  }

  std::optional<std::string> Text(const char* key) {
    if (!Take(key)) return std::nullopt;
    if (!value_.is_string()) Refuse("use a string");
    return value_.get<std::string>();
  }

  // The first word is the default.
  std::string Word(const char* key, std::initializer_list<std::string_view> words,
                   std::string_view reason = "") {
    const std::string word = Text(key).value_or(std::string(*words.begin()));
    if (std::ranges::count(words, word) > 0) return word;
    Refuse(
        fmt::format("{}{}use {}", reason, reason.empty() ? "" : ", so ", fmt::join(words, " or ")));
  }

  void Forbid(const std::string& key, std::string_view reason) {
    if (Take(key)) Refuse(fmt::format("{}, so leave it out", reason));
  }

  void ForbidTheRest() {
    while (!empty()) Forbid(std::string(left_.begin().key()), "waybill does not know that key");
  }

  // The key that was taken last.
  [[noreturn]] void Refuse(std::string_view remedy) const {
    throw ConfigError(fmt::format("--speculative-config has {:?}: {}; {}", key_,
                                  value_.is_structured() ? value_.type_name() : value_.dump(),
                                  remedy));
  }

 private:
  // False if it is absent or null.
  bool Take(const std::string& key) {
    const auto found = left_.find(key);
    if (found == left_.end()) return false;
    key_ = key;
    value_ = std::move(*found);
    left_.erase(found);
    return !value_.is_null();
  }

  Json left_;
  std::string key_;
  Json value_;
};

void ReadNgramSizes(Keys& keys, SpeculationOptions& options) {
  const auto size = [&](const char* key, const char* vllm_key) {
    const std::optional<int> vllm_size = keys.Count(vllm_key, kMaxNgram);
    const std::optional<int> own_size = keys.Count(key, kMaxNgram);
    return own_size ? own_size : vllm_size;
  };
  const std::optional<int> least = size("min_ngram_size", "prompt_lookup_min");
  const std::optional<int> most = size("max_ngram_size", "prompt_lookup_max");
  options.max_ngram = most.value_or(std::max(options.max_ngram, least.value_or(1)));
  options.min_ngram = least.value_or(std::min(options.min_ngram, options.max_ngram));
}

void ReadCounts(Keys& keys, SpeculationOptions& options) {
  const std::string method = keys.Word(
      "method", {"none", "mtp", "ngram", "naive", "ernie_mtp", "glm4_moe_mtp", "ngram_match"});
  if (method == "none" && !keys.empty()) {
    throw ConfigError(fmt::format("--speculative-config needs a method, as in '{}'", kExample));
  }
  const int tokens = keys.Count("num_speculative_tokens", kMaxDrafts).value_or(1);
  const std::optional<int> steps = keys.Count("num_model_steps", kMaxDrafts);
  const bool with_ngram = keys.Word("mtp_strategy", {"default", "with_ngram"}) == "with_ngram";
  if (method.ends_with("mtp")) {
    options.model_drafts = steps.value_or(with_ngram ? 1 : tokens);
    options.drafts = with_ngram ? std::max(tokens, options.model_drafts) : options.model_drafts;
  } else if (method.starts_with("ngram")) {
    options.drafts = tokens;
  }
}

void CheckQuantization(Keys& keys, const EngineOptions& engine) {
  const std::optional<std::string> own = keys.Text("quantization");
  if (own && ParseQuantization(*own, 0).name != ParseQuantization(engine.quantization, 0).name) {
    keys.Refuse("the draft is quantized as --quantization says, so leave it out");
  }
}

// Returns the draft's model, if one is named.
std::optional<std::string> ReadConfig(const std::string& text, EngineOptions& engine) {
  Keys keys(text);
  ReadCounts(keys, engine.speculation);
  ReadNgramSizes(keys, engine.speculation);
  engine.speculation.adaptive = keys.Flag("adaptive").value_or(true);
  keys.Word("verify_strategy", {"target_match"}, kExact);
  keys.Word("accept_policy", {"normal"}, kExact);
  keys.Forbid("max_candidate_len", kExact);
  keys.Forbid("verify_window", kExact);
  CheckQuantization(keys, engine);
  std::optional<std::string> draft_model = keys.Text("model");
  keys.ForbidTheRest();
  return draft_model;
}

void ReadSglangFlags(const SpeculationFlags& flags, SpeculationOptions& options) {
  options.drafts = flags.steps.value_or(flags.draft_tokens.value_or(2) - 1);
  if (flags.algorithm != "NGRAM") options.model_drafts = options.drafts;
}

}  // namespace

void ApplySpeculationFlags(const SpeculationFlags& flags, const std::optional<std::string>& model,
                           EngineOptions& engine) {
  std::optional<std::string> draft_model = flags.draft_model;
  if (flags.config) draft_model = ReadConfig(*flags.config, engine);
  if (flags.algorithm) ReadSglangFlags(flags, engine.speculation);
  if (!engine.speculation.uses_draft_layer() || !draft_model || draft_model == model) return;
  std::error_code not_a_path;
  if (!std::filesystem::is_directory(*draft_model, not_a_path)) {
    throw ConfigError(fmt::format(
        "the draft's model is {:?}, which is neither a folder nor the model itself; leave it out "
        "if the checkpoint has the draft layer",
        *draft_model));
  }
  engine.draft_model = *draft_model;
}

}  // namespace waybill
