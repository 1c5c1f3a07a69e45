#include "server/openai/requests.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "server/failure.h"
#include "server/openai/replies.h"
#include "server/request_fields.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

constexpr size_t kMaxIdBytes = 1024;
constexpr size_t kMaxMessages = 65536;

std::string RandomId(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}-{:08x}{:08x}{:08x}{:08x}", prefix, random(), random(), random(), random());
}

void CheckModelName(const JsonField& field, const ServedModel& model) {
  const std::string_view name = field.String().value_or("");
  if (name.empty() || name == model.name() || name == "default" || name == "unknown") return;
  throw NotFoundError(
      field.name(), fmt::format("model is \"{:.200}\", but this server has only {:?}; ask for that "
                                "or for \"default\"",
                                name, model.name()));
}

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

ReplyOptions ReadReplyOptions(JsonObject& fields, const ServedModel& model,
                              std::string_view id_prefix) {
  const int max_logprobs = model.info().options.max_logprobs;
  const std::string_view id = fields["request_id"].String(kMaxIdBytes).value_or("");
  return {
      .id = id.empty() ? RandomId(id_prefix) : std::string(id),
      .logprobs = ReadTopCount(fields, max_logprobs),
      .prompt_logprobs = fields["prompt_logprobs"].Int(0, max_logprobs),
      .token_ids = fields["return_token_ids"].Bool().value_or(false),
      .tokens_as_ids = fields["return_tokens_as_token_ids"].Bool().value_or(false),
      .stream_usage = JsonObject(fields["stream_options"])["include_usage"].Bool().value_or(false),
      .echo = fields["echo"].Bool().value_or(false)};
}

LogprobOptions LogprobsFor(const ReplyOptions& reply, LogprobMode mode) {
  LogprobOptions options{.mode = mode, .top = reply.logprobs.value_or(0)};
  if (reply.prompt_logprobs || (reply.echo && reply.logprobs)) options.prompt_start = 0;
  options.prompt_top = std::max(reply.prompt_logprobs.value_or(0), reply.echo ? options.top : 0);
  return options;
}

// All but the prompts and the format.
Job ReadSettings(JsonObject& fields, const ServedModel& model, const ReplyOptions& reply) {
  CheckModelName(fields["model"], model);
  RefuseUnsupported(fields);
  const int vocabulary = model.info().shape.vocabulary;
  const std::string_view user = fields["user"].String().value_or("");
  Job job{
      .settings = {.n = fields["n"].Int(1, kMaxChoices).value_or(1),
                   .sampling = ReadSampling(fields, model.info().sampling_defaults, vocabulary),
                   .stop = ReadStopConditions(fields, vocabulary),
                   .logprobs = LogprobsFor(reply, ReadLogprobMode(fields, model.logprobs_mode())),
                   .cache_salt =
                       std::string(fields["cache_salt"].String(kMaxCacheSaltBytes).value_or("")),
                   .stream = fields["stream"].Bool().value_or(false)},
      .text = {.include_stop = ReadIncludeStop(fields)},
      .rollout_id = user.empty() ? reply.id : std::string(user),
      .rollout_field = user.empty() && !fields["request_id"].IsBlank() ? "request_id" : "user"};
  if (const auto limit = fields["max_completion_tokens"].Int(0))
    job.settings.stop.max_tokens = limit;
  return job;
}

// The ids that take the place of a prompt, under either name. Blank if there are none.
JsonField PromptIds(JsonObject& fields) {
  const JsonField input_ids = fields["input_ids"];
  const JsonField prompt_token_ids = fields["prompt_token_ids"];
  return prompt_token_ids.IsBlank() ? input_ids : prompt_token_ids;
}

// Appends the output of an earlier request, which this one resumes.
std::vector<TokenId> FinishPrompt(std::vector<TokenId> prompt, const JsonField& source,
                                  const std::vector<TokenId>& resumed, const ServedModel& model) {
  prompt.insert(prompt.end(), resumed.begin(), resumed.end());
  if (prompt.empty()) source.Refuse("a prompt must have at least one token");
  if (std::ssize(prompt) > model.info().max_model_len) {
    throw RequestError(source.name(),
                       fmt::format("{} has {} tokens, but the context length is {}; shorten it, or "
                                   "raise --max-model-len",
                                   source.name(), prompt.size(), model.info().max_model_len));
  }
  return prompt;
}

// Templates expect a string, where clients may send a list of parts or, beside tool calls, nothing.
std::string ReadContent(const JsonField& message) {
  JsonObject fields(message);
  const JsonField role = fields["role"];
  if (!role.IsString()) role.Refuse("must be a string such as \"user\"");
  const JsonField content = fields["content"];
  if (content.IsString()) return std::string(*content.String());
  if (!content.present() && role.String() == "assistant") return "";
  if (!content.IsList()) content.Refuse("must be a string or a list of text parts");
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
    std::string content = ReadContent(message);
    messages.emplace_back(message.json())["content"] = std::move(content);
  }
  if (messages.empty()) chat.messages.Refuse("must be a list of at least one message");
  const std::string text = model.chat_template().Render(
      messages, chat.tools.json(), chat.add_generation_prompt, chat.variables.json());
  return model.Encode(chat.messages.name(), text, chat.add_special_tokens);
}

void CheckToolChoice(const JsonField& field) {
  if (!field.present()) return;
  if (field.IsString() && (field.String() == "auto" || field.String() == "none")) return;
  field.Refuse(R"(a call cannot be forced; use "auto" or "none")");
}

std::string Spell(const std::vector<TokenId>& tokens, const ServedModel& model) {
  const auto& tokenizer = model.info().tokenizer;
  return tokenizer ? tokenizer->Decode(tokens, {.skip_special_tokens = false}) : "";
}

}  // namespace

Job ReadChatRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown) {
  const Json json = ParseBody(body);
  JsonObject fields({json, ""});
  ReplyOptions reply = ReadReplyOptions(fields, model, "chatcmpl");
  if (reply.echo) fields["echo"].Refuse("a chat cannot be echoed; use /v1/completions");
  CheckToolChoice(fields["tool_choice"]);
  Job job = ReadSettings(fields, model, reply);

  const int vocabulary = model.info().shape.vocabulary;
  const Chat chat = ReadChat(fields);
  const JsonField ids = PromptIds(fields);
  job.prompts.push_back(FinishPrompt(ids.IsBlank() ? Render(chat, model) : ids.Tokens(vocabulary),
                                     ids.IsBlank() ? chat.messages : ids,
                                     fields["completion_token_ids"].Tokens(vocabulary), model));
  job.format = MakeChatFormat(model, std::move(reply));
  unknown.Log(fields);
  return job;
}

Job ReadCompletionRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown) {
  const Json json = ParseBody(body);
  JsonObject fields({json, ""});
  ReplyOptions reply = ReadReplyOptions(fields, model, "cmpl");
  Job job = ReadSettings(fields, model, reply);
  job.text.continues_prompt = true;

  const int vocabulary = model.info().shape.vocabulary;
  const JsonField prompt = fields["prompt"];
  const JsonField ids = PromptIds(fields);
  const JsonField& source = ids.IsBlank() ? prompt : ids;
  const JsonField resumed_ids = fields["completion_token_ids"];
  const std::vector<TokenId> resumed = resumed_ids.Tokens(vocabulary);
  if (source.IsBatch() && !resumed.empty()) resumed_ids.Refuse("a batch cannot be resumed");
  const bool add_special_tokens = fields["add_special_tokens"].Bool().value_or(true);
  for (const JsonField& item : source.IsBatch() ? source.Items(kMaxBatch) : std::vector{source}) {
    if (!item.IsString() && !item.IsList()) item.Refuse("must be text or a list of token ids");
    job.prompts.push_back(
        FinishPrompt(item.IsString() ? model.Encode(item.name(), *item.String(), add_special_tokens)
                                     : item.Tokens(vocabulary),
                     item, resumed, model));
    if (!reply.echo) continue;
    reply.prompt_texts.push_back(item.IsString() && resumed.empty()
                                     ? std::string(*item.String())
                                     : Spell(job.prompts.back(), model));
  }
  job.format = MakeCompletionFormat(model, std::move(reply));
  unknown.Log(fields);
  return job;
}

}  // namespace waybill
