// Tool calls and reasoning. Parts: a model's text; the request's tools; the end of the prompt.
#include <nlohmann/json.hpp>

#include "harness.h"
#include "text/reply/parser.h"
#include "text/utf8.h"

namespace waybill::fuzz {
namespace {

ReplyParts ParseInPieces(ReplyParser parser, std::string_view text, size_t piece) {
  ReplyParts parts;
  for (size_t at = 0; at < text.size(); at += piece) parser.Push(text.substr(at, piece), parts);
  parser.Finish(text.size() % 2 == 0 ? "" : tag::kEndCall, parts);
  return parts;
}

bool SameCall(const ToolCall& a, const ToolCall& b) {
  return a.name == b.name && a.arguments == b.arguments;
}

void CheckReply(const ReplyParser& parser, std::string_view text) {
  const ReplyParts whole = ParseInPieces(parser, text, text.size());
  const ReplyParts streamed = ParseInPieces(parser, text, 1 + text.size() % 7);
  Require(whole.content == streamed.content && whole.reasoning == streamed.reasoning &&
              std::ranges::equal(whole.calls, streamed.calls, SameCall),
          "a streamed reply has the parts of a whole one");
  Require(IsUtf8(whole.content) && IsUtf8(whole.reasoning), "the parts are UTF-8");
  for (const ToolCall& call : whole.calls) {
    Require(IsUtf8(call.name), "a call's name is UTF-8");
    Require(nlohmann::json::parse(call.arguments).is_object(), "arguments are a JSON object");
  }
  if (whole.calls.empty() && text.find('<') == std::string_view::npos) {
    const auto letters = [](std::string_view all) {
      return all.size() - std::ranges::count(all, '\n');
    };
    Require(letters(whole.reasoning + whole.content) == letters(text), "no plain text is lost");
  }

  ReplyParser resumed = parser;
  resumed.Resume(text.substr(0, text.size() / 2));
  ReplyParts rest;
  resumed.Push(text.substr(text.size() / 2), rest);
  resumed.Finish(text.size() % 2 == 0 ? "" : tag::kEndCall, rest);
  Require(rest.calls.size() <= whole.calls.size() &&
              std::equal(rest.calls.rbegin(), rest.calls.rend(), whole.calls.rbegin(), SameCall),
          "a resumed reply ends with the same calls");
}

}  // namespace

void Run(std::string_view input) {
  const auto [bytes, tools_text, end_of_prompt] = Parts<3>(input);
  const std::string text = RepairUtf8(bytes);  // As the detokenizer gives it.
  const auto tools = nlohmann::ordered_json::parse(tools_text, nullptr, /*allow_exceptions=*/false);
  const auto reasoning = static_cast<ReasoningSyntax>(input.size() % 3);
  for (const auto calls : {CallSyntax::kJsonObject, CallSyntax::kKeyValue, CallSyntax::kJsonList}) {
    CheckReply(ReplyParser({calls, reasoning}, tools, end_of_prompt), text);
  }
}

}  // namespace waybill::fuzz
