#include "server/openai/chat_messages.h"

#include <fmt/format.h>

#include <algorithm>
#include <random>
#include <span>
#include <string>
#include <utility>

namespace waybill {
namespace {

// Enough for a tag and the white space after it, even at one byte each.
constexpr size_t kPromptEndTokens = 32;

bool WantsCalls(JsonObject& fields, bool prompt_is_ids) {
  const JsonField choice = fields["tool_choice"];
  // Ids may hold tools that the request does not list.
  if (!choice.present()) return prompt_is_ids || !fields["tools"].IsBlank();
  if (!choice.IsString() || (choice.String() != "auto" && choice.String() != "none")) {
    choice.Refuse(R"(a call cannot be forced; use "auto" or "none")");
  }
  return choice.String() == "auto";
}

std::string BytesOf(std::span<const TokenId> tokens, const Vocabulary& vocabulary) {
  std::string bytes;
  for (const TokenId token : tokens) bytes += vocabulary.Bytes(token);
  return bytes;
}

std::string_view StopOf(const Finish& finish, const Vocabulary& vocabulary) {
  if (finish.reason == FinishReason::kStopToken) return vocabulary.Bytes(finish.stop_token);
  return finish.stop_string;
}

}  // namespace

ReplyParser ReadReplyParser(JsonObject& fields, const ServedModel& model, bool prompt_is_ids,
                            size_t resumed, JobItem& item) {
  ReplySyntax syntax = model.reply_syntax();
  if (!WantsCalls(fields, prompt_is_ids)) syntax.calls = CallSyntax::kNone;
  if (!fields["separate_reasoning"].Bool().value_or(true)) {
    syntax.reasoning = ReasoningSyntax::kNone;
  }
  const Vocabulary& vocabulary = model.vocabulary();
  const std::vector<std::string_view> tags = TagsOf(syntax);
  for (const TokenId token : model.special_tags()) {
    if (std::ranges::count(tags, vocabulary.Bytes(token)) > 0) item.text.tags.push_back(token);
  }

  const std::span<const TokenId> tokens = item.request.prompt;
  const auto prompt = tokens.first(tokens.size() - resumed);
  ReplyParser parser(syntax, fields["tools"].json(),
                     BytesOf(prompt.last(std::min(prompt.size(), kPromptEndTokens)), vocabulary));
  parser.Resume(BytesOf(tokens.last(resumed), vocabulary));
  return parser;
}

ChatMessages::ChatMessages(const Vocabulary& vocabulary, ReplyParser parser)
    : vocabulary_(vocabulary), choices_{{std::move(parser)}} {
  std::random_device random;
  next_id_ = std::uniform_int_distribution<uint64_t>()(random);
}

void ChatMessages::Write(JsonWriter& json, const Results& results, const ChoiceNews& news,
                         bool streamed) {
  choices_.resize(results.choices.size(), choices_.front());  // At the first call, so unused.
  Choice& choice = choices_[news.index];
  const std::optional<Finish>& finish = results.choices[news.index].finish;
  ReplyParts parts;
  choice.parser.Push(news.text, parts);
  if (finish) choice.parser.Finish(StopOf(*finish, vocabulary_), parts);

  json.Key("content").String(parts.content);
  if (!parts.reasoning.empty()) json.Key("reasoning_content").String(parts.reasoning);
  if (parts.calls.empty()) return;
  json.Key("tool_calls").BeginList();
  for (const ToolCall& call : parts.calls) {
    json.BeginObject();
    if (streamed) json.Key("index").Int(choice.calls);
    json.Key("id").String(fmt::format("call_{:016x}", next_id_++)).Key("type").String("function");
    json.Key("function").BeginObject().Key("name").String(call.name);
    json.Key("arguments").String(call.arguments).EndObject().EndObject();
    ++choice.calls;
  }
  json.EndList();
}

}  // namespace waybill
