#include "text/reply/syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string>

#include "base/errors.h"
#include "text/chat_template.h"

namespace waybill {
namespace {

template <class Syntax>
struct Named {
  std::string_view name;
  Syntax syntax;
};

constexpr auto kCallParsers = std::to_array<Named<CallSyntax>>({
    {"none", CallSyntax::kNone},
    {"hermes", CallSyntax::kJsonObject},
    {"qwen", CallSyntax::kJsonObject},
    {"qwen25", CallSyntax::kJsonObject},
    {"ernie45", CallSyntax::kJsonObject},
    {"ernie-x1", CallSyntax::kJsonObject},
    {"ernie-45-vl-thinking", CallSyntax::kJsonObject},
    {"glm", CallSyntax::kKeyValue},
    {"glm45", CallSyntax::kKeyValue},
    {"glm47", CallSyntax::kKeyValue},
    {"granite", CallSyntax::kJsonList},
});

constexpr auto kReasoningParsers = std::to_array<Named<ReasoningSyntax>>({
    {"none", ReasoningSyntax::kNone},
    {"qwen3", ReasoningSyntax::kThink},
    {"qwen3-thinking", ReasoningSyntax::kThink},
    {"deepseek-r1", ReasoningSyntax::kThink},
    {"glm45", ReasoningSyntax::kThink},
    {"glm47", ReasoningSyntax::kThink},
    {"ernie-45-vl", ReasoningSyntax::kThink},
    {"ernie-45-vl-thinking", ReasoningSyntax::kThink},
    {"ernie45", ReasoningSyntax::kThinkAndResponse},
    {"ernie-x1", ReasoningSyntax::kThinkAndResponse},
});

template <class Syntax, size_t kCount>
std::optional<Syntax> Find(const std::array<Named<Syntax>, kCount>& parsers, std::string_view flag,
                           std::string_view given) {
  std::string name(given);
  std::ranges::replace(name, '_', '-');
  std::string names = "auto";
  if (name == names) return std::nullopt;
  for (const Named<Syntax>& parser : parsers) {
    if (parser.name == name) return parser.syntax;
    names.append(", ").append(parser.name);
  }
  throw ConfigError(fmt::format("{} is {:?}; use one of {}", flag, given, names));
}

CallSyntax CallSyntaxOf(const ChatTemplate& chat_template) {
  if (chat_template.Mentions(tag::kKey)) return CallSyntax::kKeyValue;
  if (chat_template.Mentions(tag::kCallList)) return CallSyntax::kJsonList;
  // Qwen3-Coder has the same tags around another language.
  const bool json = chat_template.Mentions(tag::kCall) && !chat_template.Mentions("<function=");
  return json ? CallSyntax::kJsonObject : CallSyntax::kNone;
}

ReasoningSyntax ReasoningSyntaxOf(const ChatTemplate& chat_template) {
  if (!chat_template.Mentions(tag::kThink)) return ReasoningSyntax::kNone;
  return chat_template.Mentions(tag::kResponse) ? ReasoningSyntax::kThinkAndResponse
                                                : ReasoningSyntax::kThink;
}

}  // namespace

std::vector<std::string_view> TagsOf(ReplySyntax syntax) {
  std::vector<std::string_view> tags;
  const auto add_if = [&](bool used, std::initializer_list<std::string_view> more) {
    if (used) tags.insert(tags.end(), more);
  };
  add_if(syntax.reasoning != ReasoningSyntax::kNone, {tag::kThink, tag::kEndThink});
  add_if(syntax.reasoning == ReasoningSyntax::kThinkAndResponse,
         {tag::kResponse, tag::kEndResponse});
  add_if(syntax.calls != CallSyntax::kNone, {tag::kCall, tag::kEndCall});
  add_if(syntax.calls == CallSyntax::kJsonList, {tag::kCallList});
  add_if(syntax.calls == CallSyntax::kKeyValue,
         {tag::kKey, tag::kEndKey, tag::kValue, tag::kEndValue});
  return tags;
}

std::optional<CallSyntax> ParseToolCallParser(std::string_view name) {
  return Find(kCallParsers, "--tool-call-parser", name);
}

std::optional<ReasoningSyntax> ParseReasoningParser(std::string_view name) {
  return Find(kReasoningParsers, "--reasoning-parser", name);
}

ReplySyntax SyntaxOf(const ChatTemplate& chat_template) {
  return {.calls = CallSyntaxOf(chat_template), .reasoning = ReasoningSyntaxOf(chat_template)};
}

}  // namespace waybill
