#include "server/reply_fields.h"

#include <algorithm>
#include <cstdint>

namespace waybill {

void WriteFinishReason(JsonWriter& json, const std::optional<Finish>& finish) {
  json.Key("finish_reason");
  if (!finish) {
    json.Null();
  } else if (finish->reason == FinishReason::kLength) {
    json.String("length");
  } else {
    json.String(finish->reason == FinishReason::kAbort ? "abort" : "stop");
  }
}

void WriteUsage(JsonWriter& json, const Results& results) {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  for (const PromptResult& result : results.prompts) {
    prompt += std::ssize(result.tokens());
    cached += result.cached_tokens;
  }
  for (const ChoiceResult& result : results.choices) completion += std::ssize(result.tokens);
  json.Key("usage").BeginObject().Key("prompt_tokens").Int(prompt);
  json.Key("completion_tokens").Int(completion).Key("total_tokens").Int(prompt + completion);
  json.Key("prompt_tokens_details").BeginObject().Key("cached_tokens").Int(cached).EndObject();
  json.EndObject();
}

void WriteWeightVersions(JsonWriter& json, const ChoiceResult& choice) {
  json.Key("weight_versions").BeginList();
  for (const auto& [version, start, end] : choice.weight_versions) {
    json.BeginObject().Key("version").String(version);
    json.Key("start").Int(start).Key("end").Int(end).EndObject();
  }
  json.EndList();
}

void WriteIds(JsonWriter& json, std::string_view key, std::span<const ScoredToken> tokens) {
  json.Key(key).BeginList();
  for (const ScoredToken& scored : tokens) json.Int(scored.token);
  json.EndList();
}

void WriteTrace(JsonWriter& json, const Results& results, int choice, const ServedModel& model,
                TraceEncoding encoding) {
  const std::optional<Trace>& trace = results.choices[choice].trace;
  const int start = results.PromptOf(choice).item.trace_start;
  json.Key("routed_experts");
  trace ? json.Raw(EncodeTrace(*trace, start, model.routing_shape(), encoding)) : json.Null();
}

void WriteSamplingMask(JsonWriter& json, const Request& request,
                       std::span<const ScoredToken> tokens, const ServedModel& model) {
  json.Key("sampling_mask");
  if (!CutsTokens(request, model)) {
    json.Null();
    return;
  }
  json.BeginList();
  for (const ScoredToken& scored : tokens) json.Tokens(KeptSet(scored));
  json.EndList();
}

bool CutsTokens(const Request& request, const ServedModel& model) {
  const SamplingParams& sampling = request.sampling;
  return sampling.temperature == 0 || sampling.top_p < 1 || sampling.min_p > 0 ||
         (sampling.top_k > 0 && sampling.top_k < model.info().shape.vocabulary);
}

std::span<const TokenId> KeptSet(const ScoredToken& scored) {
  if (scored.kept_set.empty()) return {&scored.token, 1};  // A greedy draw.
  return scored.kept_set;
}

double Floored(float logprob) { return std::max(-9999.0f, logprob); }

}  // namespace waybill
