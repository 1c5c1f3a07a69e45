#include "server/request_fields.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <string_view>
#include <vector>

#include "base/errors.h"

namespace waybill {
namespace {

constexpr std::array kUnsupported = {"allowed_token_ids",
                                     "bad_words",
                                     "chat_template",
                                     "continue_final_message",
                                     "custom_logit_processor",
                                     "ebnf",
                                     "features",
                                     "guided_choice",
                                     "guided_grammar",
                                     "guided_json",
                                     "guided_regex",
                                     "guided_whitespace_pattern",
                                     "input_embeds",
                                     "json_schema",
                                     "logits_processors",
                                     "lora_path",
                                     "prompt_embeds",
                                     "reasoning_max_tokens",
                                     "regex",
                                     "return_meta_info",
                                     "return_routed_experts",
                                     "routed_experts_prompt_start",
                                     "routed_experts_start_len",
                                     "structural_tag",
                                     "structured_outputs",
                                     "suffix",
                                     "truncate_prompt_tokens",
                                     "use_beam_search"};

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

}  // namespace

SamplingParams ReadSampling(JsonObject& fields, SamplingParams defaults, int vocabulary) {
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
  defaults.seed = fields["seed"].Bits64();
  return defaults;
}

StopConditions ReadStopConditions(JsonObject& fields, int vocabulary) {
  return {.max_tokens = fields["max_tokens"].Int(0),
          .min_tokens = fields["min_tokens"].Int(0).value_or(0),
          .ignore_eos = fields["ignore_eos"].Bool().value_or(false),
          .token_ids = fields["stop_token_ids"].Tokens(vocabulary),
          .strings = ReadStopStrings(fields["stop"]),
          .skip_special_tokens = fields["skip_special_tokens"].Bool().value_or(true)};
}

bool ReadIncludeStop(JsonObject& fields) {
  const bool untrimmed = fields["no_stop_trim"].Bool().value_or(false);
  return fields["include_stop_str_in_output"].Bool().value_or(false) || untrimmed;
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
