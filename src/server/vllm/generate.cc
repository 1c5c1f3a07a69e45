#include "server/vllm/generate.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/openai/logprobs.h"
#include "server/reply_fields.h"
#include "server/request_fields.h"

namespace waybill {
namespace {

struct VllmOptions {
  bool prompt_ids = false;
  bool stream_usage = false;
};

class VllmFormat : public ReplyFormat {
 public:
  VllmFormat(const ServedModel& model, VllmOptions options)
      : model_(model), options_(options), logprobs_(model.vocabulary(), /*as_ids=*/true) {}

  std::string Whole(const Results& results) override {
    JsonWriter json = Begin(results);
    for (int index = 0; const ChoiceResult& choice : results.choices) {
      WriteChoice(json, results, {.index = index++, .tokens = choice.tokens});
    }
    WritePrompt(json.EndList(), results.prompts.front());
    WriteUsage(json, results);
    return json.EndObject().Take();
  }

  std::string Event(const Results& results, const ChoiceNews& news) override {
    JsonWriter json = Begin(results);
    WriteChoice(json, results, news);
    json.EndList();
    if (!std::exchange(begun_, true)) WritePrompt(json, results.prompts.front());
    return json.EndObject().Take();
  }

  std::vector<std::string> ClosingEvents(const Results& results) override {
    if (!options_.stream_usage) return {};
    JsonWriter json = Begin(results);
    WriteUsage(json.EndList(), results);
    return {json.EndObject().Take()};
  }

 private:
  // Leaves the list of choices open.
  static JsonWriter Begin(const Results& results) {
    JsonWriter json;
    json.BeginObject().Key("request_id").String(results.prompts.front().item.id);
    json.Key("choices").BeginList();
    return json;
  }

  void WriteChoice(JsonWriter& json, const Results& results, const ChoiceNews& news) const {
    const JobItem& item = results.prompts.front().item;
    const std::optional<Finish>& finish = results.choices[news.index].finish;
    json.BeginObject().Key("index").Int(news.index);
    WriteIds(json, "token_ids", news.tokens);
    json.Key("logprobs");
    if (item.logprobs) {
      logprobs_.WriteChat(json, news.tokens);
    } else {
      json.Null();
    }
    if (item.request.logprobs.kept_sets) WriteSamplingMask(json, item.request, news.tokens, model_);
    if (finish) {
      WriteWeightVersions(json, results.choices[news.index]);
      const bool prime_rl = model_.options().routed_experts_format == TraceEncoding::kPrimeRl;
      WriteTrace(json, results, news.index, model_,
                 prime_rl ? TraceEncoding::kPrimeRl : TraceEncoding::kVllm);
    }
    WriteFinishReason(json, finish);
    json.EndObject();
  }

  void WritePrompt(JsonWriter& json, const PromptResult& prompt) const {
    const LogprobOptions& asked = prompt.item.request.logprobs;
    if (options_.prompt_ids) json.Key("prompt_token_ids").Tokens(prompt.tokens());
    json.Key("prompt_logprobs");
    if (asked.prompt_start) {
      logprobs_.WritePrompt(json, prompt, asked.prompt_top);
    } else {
      json.Null();
    }
  }

  const ServedModel& model_;
  const VllmOptions options_;
  const LogprobWriter logprobs_;
  bool begun_ = false;
};

void ReadLogprobs(JsonObject& params, const ServedModel& model, JobItem& item) {
  const int max = model.info().options.max_logprobs;
  const std::optional<int> top = params["logprobs"].Int(0, max);
  const std::optional<int> prompt_top = params["prompt_logprobs"].Int(0, max);
  LogprobOptions& options = item.request.logprobs = LogprobsByFlags(model);
  item.logprobs = top.has_value();
  options.top = top.value_or(0);
  options.prompt_top = prompt_top.value_or(0);
  if (prompt_top) options.prompt_start = 0;
}

// prime-rl puts into sampling_params some fields that vLLM has beside it.
JsonField Either(const JsonField& inner, const JsonField& outer) {
  return inner.IsBlank() ? outer : inner;
}

}  // namespace

Job ReadVllmRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown) {
  const Json json = ParseBody(body);
  JsonObject fields({json, ""});
  JsonObject params(fields["sampling_params"]);
  CheckModelName(fields["model"], model);
  RefuseUnsupported(fields);
  RefuseUnsupported(params);
  const JsonField output_mode = fields["output_mode"];
  if (output_mode.String().value_or("tokens") != "tokens") {
    output_mode.Refuse("this route returns only \"tokens\"; /v1/completions returns text");
  }
  fields["priority"].Int();  // Requests start in their order of arrival.

  JobItem item = ReadSettings(params, SamplingParams(), model);
  ReadNames(fields["request_id"], fields["user"], "generate-tokens", item);
  ReadLogprobs(params, model, item);
  item.request.cache_salt = ReadCacheSalt(Either(params["cache_salt"], fields["cache_salt"]));
  item.request.trace = AsksForTrace(fields, model) || model.options().return_routed_experts ||
                       model.options().replay.responds();
  const JsonField ids = fields["token_ids"];
  SetPrompt(ids.Tokens(model.info().shape.vocabulary), ids,
            Either(TraceStartField(params), TraceStartField(fields)), model, item);

  const VllmOptions options{
      .prompt_ids =
          Either(params["return_token_ids"], fields["return_token_ids"]).Bool().value_or(false),
      .stream_usage = JsonObject(fields["stream_options"])["include_usage"].Bool().value_or(false)};
  Job job{.stream = fields["stream"].Bool().value_or(false),
          .format = std::make_unique<VllmFormat>(model, options)};
  job.batch.Add(std::move(item));
  unknown.Log(fields);
  unknown.Log(params);
  return job;
}

}  // namespace waybill
