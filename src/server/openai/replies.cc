#include "server/openai/replies.h"

#include <cstdint>
#include <ctime>
#include <utility>

#include "server/json/writer.h"
#include "server/openai/chat_messages.h"
#include "server/openai/logprobs.h"
#include "server/reply_fields.h"
#include "server/sglang/meta_info.h"

namespace waybill {
namespace {

// The envelope that both routes share. A whole reply is the news of every choice from its start.
class OpenAiFormat : public ReplyFormat {
 public:
  OpenAiFormat(const ServedModel& model, ReplyOptions options)
      : options_(std::move(options)),
        logprobs_(model.vocabulary(), options_.tokens_as_ids),
        model_(model) {}

  std::string Whole(const Results& results) override {
    JsonWriter json = Begin(results, /*streamed=*/false);
    for (int index = 0; const ChoiceResult& choice : results.choices) {
      WriteChoice(json, results, {.index = index++, .tokens = choice.tokens, .text = choice.text},
                  /*streamed=*/false);
    }
    json.EndList();
    WriteTopLevel(json, results);
    WriteTopLevelTrace(json, results);
    WriteUsage(json, results);
    return json.EndObject().Take();
  }

  std::string Event(const Results& results, const ChoiceNews& news) override {
    JsonWriter json = Begin(results, /*streamed=*/true);
    WriteChoice(json, results, news, /*streamed=*/true);
    json.EndList();
    if (!std::exchange(begun_, true)) WriteTopLevel(json, results);
    return json.EndObject().Take();
  }

  std::vector<std::string> ClosingEvents(const Results& results) override {
    std::vector<std::string> events;
    if (options_.trace == TraceEncoding::kSglang && results.choices.front().trace) {
      JsonWriter json = Begin(results, /*streamed=*/true);
      WriteTopLevelTrace(json.EndList(), results);
      events.push_back(json.EndObject().Take());
    }
    if (options_.stream_usage) {
      JsonWriter json = Begin(results, /*streamed=*/true);
      WriteUsage(json.EndList(), results);
      events.push_back(json.EndObject().Take());
    }
    return events;
  }

 protected:
  const ReplyOptions& options() const { return options_; }
  const LogprobWriter& logprobs() const { return logprobs_; }

  // FastDeploy's form of the ids.
  void WriteBothIdLists(JsonWriter& json, const PromptResult& prompt,
                        const ChoiceNews& news) const {
    if (!options_.token_ids) return;
    if (news.first) json.Key("prompt_token_ids").Tokens(prompt.tokens());
    WriteIds(json, "completion_token_ids", news.tokens);
  }

  void WritePromptLogprobs(JsonWriter& json, const PromptResult& prompt) const {
    if (!options_.prompt_logprobs) return;
    logprobs_.WritePrompt(json.Key("prompt_logprobs"), prompt, *options_.prompt_logprobs);
  }

 private:
  virtual std::string_view ObjectName(bool streamed) const = 0;
  virtual void WriteContent(JsonWriter& json, const Results& results, const ChoiceNews& news,
                            bool streamed) = 0;
  virtual bool CalledTools(int /*index*/) const { return false; }
  // In a whole reply, and in the first event of a stream.
  virtual void WriteTopLevel(JsonWriter& /*json*/, const Results& /*results*/) const {}

  // Leaves the list of choices open.
  JsonWriter Begin(const Results& results, bool streamed) const {
    JsonWriter json;
    json.BeginObject().Key("id").String(results.prompts.front().item.id);
    json.Key("object").String(ObjectName(streamed));
    json.Key("created").Int(created_).Key("model").String(model_.name()).Key("choices").BeginList();
    return json;
  }

  void WriteChoice(JsonWriter& json, const Results& results, const ChoiceNews& news,
                   bool streamed) {
    json.BeginObject().Key("index").Int(news.index);
    WriteContent(json, results, news, streamed);
    if (options_.token_ids) WriteIds(json, "token_ids", news.tokens);
    const Request& request = results.PromptOf(news.index).item.request;
    if (model_.options().sampling_mask) WriteSamplingMask(json, request, news.tokens, model_);
    const std::optional<Finish>& finish = results.choices[news.index].finish;
    if (finish) WriteWeightVersions(json, results.choices[news.index]);
    if (finish && options_.meta_info) WriteMetaInfo(json, results, news.index, model_);
    if (finish && ChoiceHoldsTrace(results, news.index)) {
      WriteTrace(json, results, news.index, model_, *options_.trace);
    }
    const bool stopped = finish && (finish->reason == FinishReason::kStopToken ||
                                    finish->reason == FinishReason::kStopString);
    if (stopped && CalledTools(news.index)) {
      json.Key("finish_reason").String("tool_calls");
    } else {
      WriteFinishReason(json, finish);
    }
    json.EndObject();
  }

  // SGLang and FastDeploy have a place for one trace, so only a reply with more needs another.
  bool ChoiceHoldsTrace(const Results& results, int index) const {
    const bool several = results.choices.size() > 1;
    if (options_.trace == TraceEncoding::kSglang) return several && results.choices[index].trace;
    if (options_.trace == TraceEncoding::kFastDeploy) return several;
    return options_.trace.has_value();
  }

  void WriteTopLevelTrace(JsonWriter& json, const Results& results) const {
    if (options_.trace == TraceEncoding::kFastDeploy) {
      WriteTrace(json, results, 0, model_, *options_.trace);
    } else if (options_.trace == TraceEncoding::kSglang && results.choices.front().trace) {
      WriteTrace(json.Key("sglext").BeginObject(), results, 0, model_, *options_.trace);
      json.EndObject();
    }
  }

  const ReplyOptions options_;
  const LogprobWriter logprobs_;
  const ServedModel& model_;
  const int64_t created_ = std::time(nullptr);
  bool begun_ = false;
};

class ChatFormat : public OpenAiFormat {
 public:
  ChatFormat(const ServedModel& model, ReplyOptions options, ReplyParser parser)
      : OpenAiFormat(model, std::move(options)), messages_(model.vocabulary(), std::move(parser)) {}

 private:
  std::string_view ObjectName(bool streamed) const override {
    return streamed ? "chat.completion.chunk" : "chat.completion";
  }

  void WriteContent(JsonWriter& json, const Results& results, const ChoiceNews& news,
                    bool streamed) override {
    json.Key(streamed ? "delta" : "message").BeginObject();
    if (news.first) json.Key("role").String("assistant");
    messages_.Write(json, results, news, streamed);
    WriteBothIdLists(json, results.prompts.front(), news);
    json.EndObject().Key("logprobs");
    if (options().logprobs) {
      logprobs().WriteChat(json, news.tokens);
    } else {
      json.Null();
    }
  }

  bool CalledTools(int index) const override { return messages_.CalledTools(index); }

  void WriteTopLevel(JsonWriter& json, const Results& results) const override {
    if (options().token_ids) json.Key("prompt_token_ids").Tokens(results.prompts.front().tokens());
    WritePromptLogprobs(json, results.prompts.front());
  }

  ChatMessages messages_;
};

class CompletionFormat : public OpenAiFormat {
 public:
  using OpenAiFormat::OpenAiFormat;

 private:
  std::string_view ObjectName(bool /*streamed*/) const override { return "text_completion"; }

  void WriteContent(JsonWriter& json, const Results& results, const ChoiceNews& news,
                    bool /*streamed*/) override {
    const int prompt_index = results.choices[news.index].prompt;
    const PromptResult& prompt = results.prompts[prompt_index];
    const bool echo = options().echo && news.first;
    std::string text = echo ? options().prompt_texts[prompt_index] : "";
    json.Key("text").String(text.append(news.text));
    json.Key("logprobs");
    if (options().logprobs) {
      text_offsets_.resize(results.choices.size());
      logprobs().WriteCompletion(json, echo ? &prompt : nullptr, news.tokens, *options().logprobs,
                                 text_offsets_[news.index]);
    } else {
      json.Null();
    }
    WriteBothIdLists(json, prompt, news);
    if (news.first) WritePromptLogprobs(json, prompt);
  }

  std::vector<int64_t> text_offsets_;
};

}  // namespace

std::unique_ptr<ReplyFormat> MakeChatFormat(const ServedModel& model, ReplyOptions options,
                                            ReplyParser parser) {
  return std::make_unique<ChatFormat>(model, std::move(options), std::move(parser));
}

std::unique_ptr<ReplyFormat> MakeCompletionFormat(const ServedModel& model, ReplyOptions options) {
  return std::make_unique<CompletionFormat>(model, std::move(options));
}

std::string ListModels(const ServedModel& model) {
  JsonWriter json;
  json.BeginObject().Key("object").String("list").Key("data").BeginList().BeginObject();
  json.Key("id").String(model.name()).Key("object").String("model");
  json.Key("created").Int(std::time(nullptr)).Key("owned_by").String("waybill");
  json.Key("max_model_len").Int(model.info().max_model_len);
  return json.EndObject().EndList().EndObject().Take();
}

}  // namespace waybill
