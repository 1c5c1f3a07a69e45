// How a family marks tool calls and reasoning in its output. docs/models.md shows each form.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace waybill {

class ChatTemplate;

enum class CallSyntax : uint8_t {
  kNone,
  kJsonObject,  // Qwen and ERNIE: {"name", "arguments"} between two tags.
  kKeyValue,    // GLM: a name and tagged arguments between those tags.
  kJsonList,    // Granite: one tag, then a list of such objects.
};

enum class ReasoningSyntax : uint8_t {
  kNone,
  kThink,
  kThinkAndResponse,  // ERNIE: the answer has tags too.
};

struct ReplySyntax {
  CallSyntax calls = CallSyntax::kNone;
  ReasoningSyntax reasoning = ReasoningSyntax::kNone;
};

// Each begins with '<', and has no other.
namespace tag {
constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndThink = "</think>";
constexpr std::string_view kResponse = "<response>";
constexpr std::string_view kEndResponse = "</response>";
constexpr std::string_view kCall = "<tool_call>";
constexpr std::string_view kEndCall = "</tool_call>";
constexpr std::string_view kCallList = "<|tool_call|>";
constexpr std::string_view kKey = "<arg_key>";
constexpr std::string_view kEndKey = "</arg_key>";
constexpr std::string_view kValue = "<arg_value>";
constexpr std::string_view kEndValue = "</arg_value>";
}  // namespace tag

std::vector<std::string_view> TagsOf(ReplySyntax syntax);

// Both take a name that FastDeploy, vLLM or SGLang has for the flag, "none", or "auto", which gives
// nothing. They throw ConfigError.
std::optional<CallSyntax> ParseToolCallParser(std::string_view name);
std::optional<ReasoningSyntax> ParseReasoningParser(std::string_view name);

// A template spells the tags that its model was trained on.
ReplySyntax SyntaxOf(const ChatTemplate& chat_template);

}  // namespace waybill
