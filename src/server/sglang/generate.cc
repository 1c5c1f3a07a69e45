#include "server/sglang/generate.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/images.h"
#include "server/reply_fields.h"
#include "server/request_fields.h"
#include "server/sglang/meta_info.h"

namespace waybill {
namespace {

constexpr int kDefaultNewTokens = 128;
constexpr size_t kMaxImageBytes = size_t{1} << 30;  // Of a batch.

// Each event of a stream holds its choice from the start.
class SglangFormat : public ReplyFormat {
 public:
  SglangFormat(const ServedModel& model, bool as_list, bool token_texts)
      : model_(model), as_list_(as_list), token_texts_(token_texts) {}

  std::string Whole(const Results& results) override {
    JsonWriter json;
    if (as_list_) json.BeginList();
    for (int index = 0; index < std::ssize(results.choices); ++index) {
      WriteMembers(json.BeginObject(), results, index);
      json.EndObject();
    }
    if (as_list_) json.EndList();
    return json.Take();
  }

  std::string Event(const Results& results, const ChoiceNews& news) override {
    JsonWriter json;
    WriteMembers(json.BeginObject(), results, news.index);
    if (as_list_) json.Key("index").Int(news.index);
    return json.EndObject().Take();
  }

  std::vector<std::string> ClosingEvents(const Results& /*results*/) override { return {}; }

 private:
  void WriteMembers(JsonWriter& json, const Results& results, int index) const {
    json.Key("text").String(results.choices[index].text);
    WriteIds(json, "output_ids", results.choices[index].tokens);
    WriteMetaInfo(json, results, index, model_, token_texts_);
  }

  const ServedModel& model_;
  const bool as_list_;
  const bool token_texts_;
};

// A setting that has one value for all the prompts of a batch, or a list with one for each.
template <typename Value>
class PerPrompt {
 public:
  PerPrompt(const JsonField& field, bool is_list, size_t prompts, const auto& read) {
    for (const JsonField& item : is_list ? field.Items(kMaxBatch) : std::vector{field}) {
      values_.push_back(read(item));
    }
    if (is_list && values_.size() != prompts) {
      field.Refuse(fmt::format("a list must have one entry for each of the {} prompts", prompts));
    }
  }

  const Value& operator[](size_t prompt) const { return values_[values_.size() > 1 ? prompt : 0]; }

 private:
  std::vector<Value> values_;
};

PerPrompt<JsonField> FieldPerPrompt(const JsonField& field, size_t prompts) {
  return {field, field.IsList(), prompts, [](const JsonField& item) { return item; }};
}

JobItem ReadSamplingParams(const JsonField& field, const ServedModel& model) {
  JsonObject fields(field);
  RefuseUnsupported(fields);
  JobItem item = ReadSettings(
      fields, SamplingParams(), model,
      {.max_tokens = "max_new_tokens", .min_tokens = "min_new_tokens", .seed = "sampling_seed"});
  StopConditions& stop = item.request.stop;
  // Here alone, null differs from absent: it lifts the limit.
  if (!fields.Has("max_new_tokens")) stop.max_tokens = std::max(kDefaultNewTokens, stop.min_tokens);
  item.request.logprobs = ReadSglangLogprobs(fields);
  item.text.continues_prompt = true;
  // These change neither the tokens nor, with a tokenizer.json, the text.
  fields["spaces_between_special_tokens"].Bool();
  fields["stream_interval"].Int();
  for (const JsonField& unknown : fields.Unread(1)) {
    unknown.Refuse("SGLang's sampling_params has no such field; see docs/http.md");
  }
  return item;
}

// SGLang leaves the token at `field` unscored, and scores those after it.
std::optional<int> ReadFirstScored(const JsonField& field, int prompt_tokens) {
  const int start = field.Int(-1).value_or(-1);
  if (start > prompt_tokens) {
    field.Refuse(fmt::format("it is higher than the number of input tokens, {}", prompt_tokens));
  }
  if (start == -1 || start == prompt_tokens) return std::nullopt;
  return start + 1;
}

// The fields that ask for log-probabilities.
class LogprobFields {
 public:
  LogprobFields(JsonObject& fields, size_t prompts, const ServedModel& model)
      : wanted_(FieldPerPrompt(fields["return_logprob"], prompts)),
        start_(FieldPerPrompt(fields["logprob_start_len"], prompts)),
        top_(FieldPerPrompt(fields["top_logprobs_num"], prompts)),
        probes_(fields["token_ids_logprob"], fields["token_ids_logprob"].IsBatch(), prompts,
                [&](const JsonField& ids) { return ids.Tokens(model.info().shape.vocabulary); }),
        max_top_(model.info().options.max_logprobs) {}

  // Requires that the item has its prompt.
  void Apply(size_t prompt, JobItem& item) const {
    item.logprobs = wanted_[prompt].Bool().value_or(false);
    if (!item.logprobs) return;
    LogprobOptions& options = item.request.logprobs;
    options.prompt_start =
        ReadFirstScored(start_[prompt], static_cast<int>(item.request.prompt.size()));
    options.top = options.prompt_top = top_[prompt].Int(0, max_top_).value_or(0);
    options.probes = probes_[prompt];
  }

 private:
  PerPrompt<JsonField> wanted_, start_, top_;
  PerPrompt<std::vector<TokenId>> probes_;
  int max_top_;
};

std::vector<TokenId> ReadPrompt(const JsonField& field, bool is_text, const ServedModel& model) {
  if (!is_text) return field.Tokens(model.info().shape.vocabulary);
  return EncodeAroundImages(field.name(), field.String().value_or(""), /*add_special_tokens=*/true,
                            model);
}

// One URL, or a list of them.
std::vector<Image> ReadImageData(const JsonField& field, const ServedModel& model) {
  if (field.IsBlank()) return {};
  return ReadImages(field.IsList() ? field.Items(kMaxImages) : std::vector{field}, model);
}

}  // namespace

Job ReadSglangRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown) {
  Json json = ParseBody(body);
  // Taken out, since the other routes refuse it.
  const Json urls = json.contains("image_data") ? std::move(json["image_data"]) : Json();
  JsonObject fields({json, ""});
  RefuseUnsupported(fields);
  fields["model"].String();  // Routers add one of their own choosing.

  const JsonField text = fields["text"];
  const JsonField ids = fields["input_ids"];
  const bool is_text = text.present() && !ids.present();
  const JsonField& source = is_text ? text : ids;
  const std::vector prompts = source.IsBatch() ? source.Items(kMaxBatch) : std::vector{source};

  const JsonField params = fields["sampling_params"];
  const PerPrompt<JobItem> settings(params, params.IsList(), prompts.size(), [&](const auto& one) {
    return ReadSamplingParams(one, model);
  });
  const LogprobFields logprobs(fields, prompts.size(), model);
  const JsonField rid = fields["rid"];
  const PerPrompt<JsonField> rids = FieldPerPrompt(rid, prompts.size());
  const PerPrompt<JsonField> salts = FieldPerPrompt(fields["cache_salt"], prompts.size());
  const PerPrompt<JsonField> extra_keys = FieldPerPrompt(fields["extra_key"], prompts.size());
  const JsonField images(urls, "image_data");
  const PerPrompt<JsonField> image_data(images,
                                        source.IsBatch() && images.IsList() && !images.IsBlank(),
                                        prompts.size(), std::identity());
  const JsonField user = fields["user"];
  const JsonField trace_start = TraceStartField(fields);
  const bool trace = AsksForTrace(fields, model) || model.options().replay.responds();

  Job job{.stream = fields["stream"].Bool().value_or(false)};
  size_t image_bytes = 0;
  for (size_t i = 0; i < prompts.size(); ++i) {
    JobItem item = settings[i];
    ReadNames(rids[i], user, "gen", item);
    if (source.IsBatch() && rid.IsString() && !rid.IsBlank()) {
      item.id += fmt::format("_{}", i);
      if (user.IsBlank()) item.rollout.id = item.id;
    }
    item.request.cache_salt = ReadCacheSalt(salts[i]);
    const std::string extra_key = ReadCacheSalt(extra_keys[i]);
    if (!extra_key.empty()) item.request.cache_salt.append(1, '\0').append(extra_key);
    item.request.trace = trace;
    item.request.images = ReadImageData(image_data[i], model);
    for (const Image& image : item.request.images) image_bytes += image.bitmap().rgb.size();
    if (image_bytes > kMaxImageBytes) {
      images.Refuse(
          fmt::format("the scaled images have over {} bytes; split the batch", kMaxImageBytes));
    }
    SetPromptWithImages(ReadPrompt(prompts[i], is_text, model), prompts[i], trace_start, model,
                        item);
    logprobs.Apply(i, item);
    job.batch.Add(std::move(item));
  }
  job.format =
      std::make_unique<SglangFormat>(model, source.IsBatch() || job.batch.choices() > 1,
                                     fields["return_text_in_logprobs"].Bool().value_or(false));
  unknown.Log(fields);
  return job;
}

}  // namespace waybill
