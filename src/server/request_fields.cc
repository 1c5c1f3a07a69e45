#include "server/request_fields.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <random>
#include <utility>

#include "server/failure.h"

namespace waybill {
namespace {

constexpr size_t kMaxIdBytes = 1024;

constexpr std::array kUnsupported = {
    "allowed_token_ids",
    "audio_data",
    "bad_words",
    "chat_template",
    "content_parts",
    "continue_final_message",
    "custom_logit_processor",
    "ebnf",
    "features",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "guided_whitespace_pattern",
    "image_data",
    "input_embeds",
    "json_schema",
    "kv_transfer_params",
    "logits_processors",
    "lora_path",
    "prompt_embeds",
    "reasoning_max_tokens",
    "regex",
    "return_hidden_states",
    "return_indexer_topk",
    "return_sampling_mask",
    "session_params",
    "stop_regex",
    "structural_tag",
    "structured_outputs",
    "suffix",
    "truncate_prompt_tokens",
    "use_beam_search",
    "video_data",
};

std::vector<TokenBias> ReadLogitBias(const JsonField& field, int vocabulary) {
  std::vector<TokenBias> biases;
  for (const auto& [key, bias] : field.Members(vocabulary)) {
    TokenId token = kNoToken;
    std::from_chars(key.data(), key.data() + key.size(), token);
    if (token < 0 || token >= vocabulary || key != std::to_string(token)) {
      throw RequestError(field.name(),
                         fmt::format("{} has the key \"{:.64}\", but keys must be token ids from 0 "
                                     "to {}",
                                     field.name(), key, vocabulary - 1));
    }
    if (bias.present()) biases.push_back({token, *bias.Float()});
  }
  return biases;
}

std::vector<std::string> ReadStopStrings(const JsonField& field) {
  std::vector<std::string> strings;
  for (const JsonField& item :
       field.IsString() ? std::vector{field} : field.Items(kMaxStopStrings)) {
    if (!item.IsString()) item.Refuse("must be a string");
    if (!item.IsBlank()) strings.emplace_back(*item.String(kMaxStopStringBytes));
  }
  return strings;
}

SamplingParams ReadSampling(JsonObject& fields, SamplingParams defaults, int vocabulary,
                            const SettingNames& names) {
  const auto read = [&](std::string_view key, float& value) {
    value = fields[key].Float().value_or(value);
  };
  read("temperature", defaults.temperature);
  read("top_p", defaults.top_p);
  read("min_p", defaults.min_p);
  read("repetition_penalty", defaults.repetition_penalty);
  read("presence_penalty", defaults.presence_penalty);
  read("frequency_penalty", defaults.frequency_penalty);
  defaults.top_k = fields["top_k"].Int().value_or(defaults.top_k);
  defaults.logit_bias = ReadLogitBias(fields["logit_bias"], vocabulary);
  defaults.seed = fields[names.seed].Bits64();
  return defaults;
}

StopConditions ReadStopConditions(JsonObject& fields, int vocabulary, const SettingNames& names) {
  const std::optional<int> max_tokens = fields[names.max_tokens].Int(0);
  return {.max_tokens = max_tokens,
          .min_tokens = fields[names.min_tokens].Int(0, max_tokens.value_or(INT_MAX)).value_or(0),
          .ignore_eos = fields["ignore_eos"].Bool().value_or(false),
          .token_ids = fields["stop_token_ids"].Tokens(vocabulary),
          .strings = ReadStopStrings(fields["stop"]),
          .skip_special_tokens = fields["skip_special_tokens"].Bool().value_or(true)};
}

bool ReadIncludeStop(JsonObject& fields) {
  const bool untrimmed = fields["no_stop_trim"].Bool().value_or(false);
  return fields["include_stop_str_in_output"].Bool().value_or(false) || untrimmed;
}

}  // namespace

std::string RandomId(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}-{:08x}{:08x}{:08x}{:08x}", prefix, random(), random(), random(), random());
}

JobItem ReadSettings(JsonObject& fields, const SamplingParams& defaults, const ServedModel& model,
                     const SettingNames& names) {
  const int vocabulary = model.info().shape.vocabulary;
  return {.request = {.n = fields["n"].Int(1, kMaxChoices).value_or(1),
                      .sampling = ReadSampling(fields, defaults, vocabulary, names),
                      .stop = ReadStopConditions(fields, vocabulary, names)},
          .text = {.include_stop = ReadIncludeStop(fields)}};
}

void ReadNames(const JsonField& id, const JsonField& user, std::string_view random_prefix,
               JobItem& item) {
  const std::string_view given = id.String(kMaxIdBytes).value_or("");
  const std::string_view name = user.String().value_or("");
  item.id = given.empty() ? RandomId(random_prefix) : std::string(given);
  item.rollout = {.id = name.empty() ? item.id : std::string(name),
                  .field = name.empty() && !given.empty() ? id.name() : user.name()};
}

std::string ReadCacheSalt(const JsonField& field) {
  return std::string(field.String(kMaxCacheSaltBytes).value_or(""));
}

LogprobOptions ReadSglangLogprobs(JsonObject& fields) {
  const bool kept_sets =
      JsonObject(fields["custom_params"])["return_top_p_token_ids"].Bool().value_or(false);
  return {.mode = kept_sets ? LogprobMode::kProcessed : LogprobMode::kTempered,
          .kept_sets = kept_sets};
}

LogprobOptions LogprobsByFlags(const ServedModel& model) {
  const ServerOptions& options = model.options();
  return {.mode = options.sampling_mask ? LogprobMode::kProcessed : options.logprobs_mode,
          .kept_sets = options.sampling_mask};
}

JsonField TraceStartField(JsonObject& fields) {
  const JsonField sglang = fields["routed_experts_start_len"];
  const JsonField vllm = fields["routed_experts_prompt_start"];
  return sglang.Int().value_or(0) == 0 ? vllm : sglang;
}

bool AsksForTrace(JsonObject& fields, const ServedModel& model) {
  const JsonField field = fields["return_routed_experts"];
  const bool asks = field.Bool().value_or(false);
  if (asks && !model.info().options.record_routes) {
    field.Refuse("this server records no routes; start it with --enable-return-routed-experts");
  }
  return asks;
}

void SetPrompt(std::vector<TokenId> prompt, const JsonField& source, const JsonField& trace_start,
               const ServedModel& model, JobItem& item) {
  if (prompt.empty()) source.Refuse("a prompt must have at least one token");
  const int context = model.info().max_model_len;
  if (std::ssize(prompt) > context - (item.request.stop.max_tokens == 0 ? 0 : 1)) {
    throw RequestError(source.name(),
                       fmt::format("{} has {} tokens, but the context length is {}, output "
                                   "included; shorten it, or raise --max-model-len",
                                   source.name(), prompt.size(), context));
  }
  item.trace_start = trace_start.Int(0).value_or(0);
  if (item.trace_start > std::ssize(prompt)) {
    trace_start.Refuse(
        fmt::format("it is higher than the number of input tokens, {}", prompt.size()));
  }
  item.request.prompt = std::move(prompt);
}

void CheckModelName(const JsonField& field, const ServedModel& model) {
  const std::string_view name = field.String().value_or("");
  if (name.empty() || name == model.name() || name == "default" || name == "unknown") return;
  throw NotFoundError(
      field.name(), fmt::format("model is \"{:.200}\", but this server has only {:?}; ask for that "
                                "or for \"default\"",
                                name, model.name()));
}

void RefuseUnsupported(JsonObject& fields) {
  for (const char* key : kUnsupported) {
    const JsonField field = fields[key];
    if (!field.IsBlank()) field.Refuse("this server does not support it; leave it out");
  }
  const JsonField best_of = fields["best_of"];
  if (best_of.Int().value_or(1) != 1 && best_of.Int() != fields["n"].Int()) {
    best_of.Refuse("this server returns every sample; use n");
  }
  const JsonField format = JsonObject(fields["response_format"])["type"];
  if (format.String().value_or("text") != "text") format.Refuse("only \"text\" is supported");
}

}  // namespace waybill
