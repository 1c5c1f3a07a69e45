#include "server/openai/requests.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/images.h"
#include "server/openai/chat_messages.h"
#include "server/openai/replies.h"
#include "server/request_fields.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

constexpr size_t kMaxMessages = 65536;

// `logprobs` is a switch beside `top_logprobs`, or the count itself.
std::optional<int> ReadTopCount(JsonObject& fields, int max) {
  const JsonField logprobs = fields["logprobs"];
  const JsonField top = fields["top_logprobs"];
  const int count = top.Int(0, max).value_or(0);
  if (logprobs.present() && !logprobs.IsBool()) return std::max(*logprobs.Int(0, max), count);
  if (logprobs.Bool().value_or(false)) return count;
  if (count > 0) top.Refuse("it needs logprobs to be true");
  return std::nullopt;
}

LogprobMode ReadLogprobMode(JsonObject& fields, LogprobMode mode) {
  const bool tempered = fields["temp_scaled_logprobs"].Bool().value_or(false);
  if (fields["top_p_normalized_logprobs"].Bool().value_or(false)) return LogprobMode::kProcessed;
  return tempered && mode == LogprobMode::kRaw ? LogprobMode::kTempered : mode;
}

// The form of the reply's traces, if it holds any. Those that come unasked skip streams, as their
// own servers do.
std::optional<TraceEncoding> ReadTraceEncoding(JsonObject& fields, const ServedModel& model,
                                               bool is_chat) {
  const ServerOptions& server = model.options();
  const TraceEncoding format = server.routed_experts_format;
  if (AsksForTrace(fields, model)) return format;
  if (fields["stream"].Bool().value_or(false)) return std::nullopt;
  if (server.replay.responds()) return TraceEncoding::kFastDeploy;
  const bool unasked =
      format == TraceEncoding::kVllm || (format == TraceEncoding::kPrimeRl && !is_chat);
  return server.return_routed_experts && unasked ? std::optional(format) : std::nullopt;
}

ReplyOptions ReadReplyOptions(JsonObject& fields, const ServedModel& model, bool is_chat) {
  const int max_logprobs = model.info().options.max_logprobs;
  return {
      .logprobs = ReadTopCount(fields, max_logprobs),
      .prompt_logprobs = fields["prompt_logprobs"].Int(0, max_logprobs),
      .token_ids = fields["return_token_ids"].Bool().value_or(false),
      .tokens_as_ids = fields["return_tokens_as_token_ids"].Bool().value_or(false),
      .stream_usage = JsonObject(fields["stream_options"])["include_usage"].Bool().value_or(false),
      .meta_info = fields["return_meta_info"].Bool().value_or(false),
      .trace = ReadTraceEncoding(fields, model, is_chat),
      .echo = fields["echo"].Bool().value_or(false)};
}

// A client that asks for SGLang's meta_info trains on SGLang's log-probabilities.
LogprobOptions ReadLogprobs(JsonObject& fields, const ServedModel& model,
                            const ReplyOptions& reply) {
  const bool sglang = reply.meta_info && !model.options().sampling_mask;
  LogprobOptions options = sglang ? ReadSglangLogprobs(fields) : LogprobsByFlags(model);
  options.mode = ReadLogprobMode(fields, options.mode);
  options.top = reply.logprobs.value_or(0);
  if (reply.prompt_logprobs || (reply.echo && reply.logprobs)) options.prompt_start = 0;
  options.prompt_top = std::max(reply.prompt_logprobs.value_or(0), reply.echo ? options.top : 0);
  return options;
}

// All but the prompt.
JobItem ReadItem(JsonObject& fields, const ServedModel& model, const ReplyOptions& reply,
                 std::string_view id_prefix) {
  CheckModelName(fields["model"], model);
  RefuseUnsupported(fields);
  SettingNames names;
  if (fields["max_completion_tokens"].present()) {
    fields[names.max_tokens].Int(0);
    names.max_tokens = "max_completion_tokens";
  }
  JobItem item = ReadSettings(fields, model.info().sampling_defaults, model, names);
  ReadNames(fields["request_id"], fields["user"], id_prefix, item);
  item.logprobs = reply.logprobs.has_value();
  item.repeats_prompt = reply.token_ids || reply.echo;
  item.request.logprobs = ReadLogprobs(fields, model, reply);
  item.request.cache_salt = ReadCacheSalt(fields["cache_salt"]);
  item.request.trace = reply.trace.has_value();
  return item;
}

// The ids that take the place of a prompt, under either name. Blank if there are none.
JsonField PromptIds(JsonObject& fields) {
  const JsonField input_ids = fields["input_ids"];
  const JsonField prompt_token_ids = fields["prompt_token_ids"];
  return prompt_token_ids.IsBlank() ? input_ids : prompt_token_ids;
}

// Appends the output of an earlier request, which this one resumes.
std::vector<TokenId> Resumed(std::vector<TokenId> prompt, const std::vector<TokenId>& output) {
  prompt.insert(prompt.end(), output.begin(), output.end());
  return prompt;
}

// Templates expect a string, where clients may send a list of parts or, beside tool calls, nothing.
// A vision-language model's takes the list.
Json ReadContent(const JsonField& message, const ServedModel& model) {
  JsonObject fields(message);
  const JsonField role = fields["role"];
  if (!role.IsString()) role.Refuse("must be a string such as \"user\"");
  const JsonField content = fields["content"];
  if (content.IsString()) return std::string(*content.String());
  if (!content.present() && role.String() == "assistant") return "";
  if (!content.IsList()) content.Refuse("must be a string or a list of text parts");
  if (model.info().shape.vision) return PartsForTemplate(content);
  std::string text;
  std::string_view separator;
  for (const JsonField& item : content.Items(kMaxMessages)) {
    JsonObject part(item);
    if (part["type"].String() != "text") part["type"].Refuse("only \"text\" is supported");
    if (!part["text"].IsString()) part["text"].Refuse("must be a string");
    text.append(std::exchange(separator, "\n")).append(*part["text"].String());
  }
  return text;
}

struct Chat {
  JsonField messages, tools, variables;
  bool add_generation_prompt;
  bool add_special_tokens;
};

Chat ReadChat(JsonObject& fields) {
  return {.messages = fields["messages"],
          .tools = fields["tools"],
          .variables = fields["chat_template_kwargs"],
          .add_generation_prompt = fields["add_generation_prompt"].Bool().value_or(true),
          .add_special_tokens = fields["add_special_tokens"].Bool().value_or(false)};
}

std::vector<TokenId> Render(const Chat& chat, const ServedModel& model) {
  Json messages = Json::array();
  for (const JsonField& message : chat.messages.Items(kMaxMessages)) {
    Json content = ReadContent(message, model);
    messages.emplace_back(message.json())["content"] = std::move(content);
  }
  if (messages.empty()) chat.messages.Refuse("must be a list of at least one message");
  const std::string text = model.chat_template().Render(
      messages, chat.tools.json(), chat.add_generation_prompt, chat.variables.json());
  return EncodeAroundImages(chat.messages.name(), text, chat.add_special_tokens, model);
}

std::string Spell(const std::vector<TokenId>& tokens, const ServedModel& model) {
  const auto& tokenizer = model.info().tokenizer;
  return tokenizer ? tokenizer->Decode(tokens, {.skip_special_tokens = false}) : "";
}

}  // namespace

Job ReadChatRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown) {
  const Json json = ParseBody(body);
  JsonObject fields({json, ""});
  ReplyOptions reply = ReadReplyOptions(fields, model, /*is_chat=*/true);
  if (reply.echo) fields["echo"].Refuse("a chat cannot be echoed; use /v1/completions");
  JobItem item = ReadItem(fields, model, reply, "chatcmpl");

  const int vocabulary = model.info().shape.vocabulary;
  const Chat chat = ReadChat(fields);
  if (model.info().shape.vision) item.request.images = ReadChatImages(chat.messages, model);
  const JsonField ids = PromptIds(fields);
  const std::vector<TokenId> resumed = fields["completion_token_ids"].Tokens(vocabulary);
  SetPromptWithImages(
      Resumed(ids.IsBlank() ? Render(chat, model) : ids.Tokens(vocabulary), resumed),
      ids.IsBlank() ? chat.messages : ids, TraceStartField(fields), model, item);
  ReplyParser parser = ReadReplyParser(fields, model, !ids.IsBlank(), resumed.size(), item);
  Job job{.stream = fields["stream"].Bool().value_or(false),
          .format = MakeChatFormat(model, std::move(reply), std::move(parser))};
  job.batch.Add(std::move(item));
  unknown.Log(fields);
  return job;
}

Job ReadCompletionRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown) {
  const Json json = ParseBody(body);
  JsonObject fields({json, ""});
  ReplyOptions reply = ReadReplyOptions(fields, model, /*is_chat=*/false);
  JobItem settings = ReadItem(fields, model, reply, "cmpl");
  settings.text.continues_prompt = true;

  const int vocabulary = model.info().shape.vocabulary;
  const JsonField prompt = fields["prompt"];
  const JsonField ids = PromptIds(fields);
  const JsonField& source = ids.IsBlank() ? prompt : ids;
  const JsonField resumed_ids = fields["completion_token_ids"];
  const std::vector<TokenId> resumed = resumed_ids.Tokens(vocabulary);
  if (source.IsBatch() && !resumed.empty()) resumed_ids.Refuse("a batch cannot be resumed");
  const bool add_special_tokens = fields["add_special_tokens"].Bool().value_or(true);
  const JsonField trace_start = TraceStartField(fields);
  Job job{.stream = fields["stream"].Bool().value_or(false)};
  for (const JsonField& one : source.IsBatch() ? source.Items(kMaxBatch) : std::vector{source}) {
    if (!one.IsString() && !one.IsList()) one.Refuse("must be text or a list of token ids");
    JobItem item = settings;
    SetPrompt(Resumed(one.IsString() ? model.Encode(one.name(), *one.String(), add_special_tokens)
                                     : one.Tokens(vocabulary),
                      resumed),
              one, trace_start, model, item);
    if (reply.echo) {
      reply.prompt_texts.push_back(one.IsString() && resumed.empty()
                                       ? std::string(*one.String())
                                       : Spell(item.request.prompt, model));
    }
    job.batch.Add(std::move(item));
  }
  job.format = MakeCompletionFormat(model, std::move(reply));
  unknown.Log(fields);
  return job;
}

}  // namespace waybill
