#include "text/chat_template.h"

#include <fmt/format.h>

#include <array>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/errors.h"
#include "base/files.h"
#include "text/chat_template_files.h"
#include "text/jinja/budget.h"
#include "text/jinja/error.h"
#include "text/jinja/from_json.h"
#include "text/jinja/object.h"
#include "text/jinja/parser.h"
#include "text/jinja/printing.h"
#include "text/jinja/renderer.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace waybill {
namespace {

using jinja::Arguments;
using jinja::Dict;
using jinja::Items;
using jinja::TemplateError;
using jinja::Value;
using Json = nlohmann::ordered_json;

jinja::Body ParseFile(const TemplateSource& source) {
  try {
    return jinja::Parse(source.text);
  } catch (const TemplateError& error) {
    throw FileError(fmt::format("{} is not a valid template: {}; give another with --chat-template",
                                source.origin, error.what()));
  }
}

std::string ReadFlag(const std::string& flag) {
  std::error_code no_such_file;
  const bool is_file = std::filesystem::exists(flag, no_such_file);
  if (!is_file && flag.find('{') == std::string::npos) {
    throw ConfigError(fmt::format(
        "--chat-template is {:?}, but there is no such file; give a file or a template's text",
        flag));
  }
  return is_file ? ReadTextFile(flag) : flag;
}

jinja::Body ParseFlag(const std::string& text) {
  try {
    return jinja::Parse(text);
  } catch (const TemplateError& error) {
    throw ConfigError(fmt::format("--chat-template is not a valid template: {}", error.what()));
  }
}

Value RaiseException(const Arguments& arguments) {
  throw RequestError(
      "messages", "the chat template refuses `messages`: " + Str(arguments.Bind({{"message"}})[0]));
}

// As Python's strftime on a time that has no zone.
std::string FormatTime(std::string_view format, std::chrono::system_clock::time_point time) {
  const auto microseconds = time.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000;
  jinja::SpendOnItems(format.size());
  std::string c_format;
  for (size_t at = 0; at < format.size();) {
    const std::string_view part = format.substr(at, format[at] == '%' ? 2 : 1);
    at += part.size();
    if (part != "%z" && part != "%Z") {
      c_format += part == "%f" ? fmt::format("{:06}", microseconds) : std::string(part);
    }
  }
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::array<char, 4096> text{};
  return RepairUtf8(
      {text.data(), std::strftime(text.data(), text.size(), c_format.c_str(), &local)});
}

// What every rendering starts from.
Dict CommonVariables(const std::filesystem::path& model_folder, ChatTemplate::Clock clock) {
  Dict variables;
  variables.Set("raise_exception", jinja::MakeFunction(RaiseException));
  variables.Set("strftime_now",
                jinja::MakeFunction([now = std::move(clock)](const Arguments& given) {
                  return Value(FormatTime(given.Bind({{"format"}})[0].string(), now()));
                }));
  for (const auto& [name, text] : ReadSpecialTokens(model_folder)) variables.Set(name, Value(text));
  variables.Set("documents", Value());
  return variables;
}

// Runs `read`, and blames a failure on the request's `field`.
Value ReadField(const std::string& field, const auto& read) {
  try {
    return read();
  } catch (const TemplateError& error) {
    throw RequestError(field, fmt::format("`{}` is malformed: {}", field, error.what()));
  }
}

// A copy of the mapping `object`, with `change` applied to its `key`, if it has one.
Value Changing(const Value& object, std::string_view key, const auto& change) {
  const Value* old = object.dict().Find(key);
  if (old == nullptr || old->is_none()) return object;
  Dict changed = object.dict();
  changed.Set(key, change(*old));
  return Value(std::move(changed));
}

// OpenAI's clients send a call's arguments as text, but templates expect a mapping.
Value ReadToolCall(const Value& call, const std::string& field) {
  const auto parse = [&](const Value& arguments) {
    if (!arguments.is_string()) return arguments;
    if (jinja::Strip(arguments.string()).empty()) return Value(Dict());
    return ReadField(field + ".function.arguments",
                     [&] { return jinja::ParseJson(arguments.string()); });
  };
  return Changing(call, "function",
                  [&](const Value& function) { return Changing(function, "arguments", parse); });
}

Value ReadMessage(const Json& json, const std::string& field) {
  const Value message = jinja::FromJson(json);
  const Value* role = message.dict().Find("role");
  if (role == nullptr || !role->is_string()) jinja::Fail("expected a string as its `role`");
  return Changing(message, "tool_calls", [&](const Value& calls) {
    Items read;
    for (const Value& call : calls.items()) {
      const std::string call_field = fmt::format("{}.tool_calls[{}]", field, read.size());
      read.push_back(ReadField(call_field, [&] { return ReadToolCall(call, call_field); }));
    }
    return Value(std::move(read));
  });
}

Value ReadMessages(const Json& json) {
  if (!json.is_array() || json.empty()) jinja::Fail("expected a list of at least one message");
  Items messages;
  for (const Json& message : json) {
    const std::string field = fmt::format("messages[{}]", messages.size());
    messages.push_back(ReadField(field, [&] { return ReadMessage(message, field); }));
  }
  return Value(std::move(messages));
}

Value ReadTools(const Json& json) {
  Value tools = jinja::FromJson(json);
  if (tools.is_none()) return tools;
  for (const Value& tool : tools.items()) {
    if (!tool.is_dict()) tool.FailExpecting("a mapping for each tool");
  }
  return tools;
}

Value ReadVariables(const Json& json) {
  Value variables = json.is_null() ? Value(Dict()) : jinja::FromJson(json);
  for (const std::string_view name : {"messages", "tools"}) {
    if (variables.dict().Find(name) != nullptr) jinja::Fail("give `{}` beside it, not in it", name);
  }
  return variables;
}

}  // namespace

struct ChatTemplate::Parts {
  jinja::Body standard;
  std::optional<jinja::Body> tool_use;
  std::string text;  // Of both.
  Dict variables;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

std::optional<ChatTemplate> ChatTemplate::Load(const std::filesystem::path& model_folder,
                                               const std::string& flag, Clock clock) {
  auto parts = std::make_shared<Parts>();
  if (flag.empty()) {
    const TemplateSources sources = ReadTemplateSources(model_folder);
    if (!sources.standard) return std::nullopt;
    parts->standard = ParseFile(*sources.standard);
    if (sources.tool_use) parts->tool_use = ParseFile(*sources.tool_use);
    parts->text = sources.standard->text + sources.tool_use.value_or(TemplateSource()).text;
  } else {
    parts->text = ReadFlag(flag);
    parts->standard = ParseFlag(parts->text);
  }
  parts->variables = CommonVariables(model_folder, std::move(clock));
  return ChatTemplate(std::move(parts));
}

bool ChatTemplate::Mentions(std::string_view text) const {
  return parts_->text.find(text) != std::string::npos;
}

std::string ChatTemplate::Render(const Json& messages, const Json& tools,
                                 bool add_generation_prompt, const Json& variables) const {
  const bool use_tools = !tools.is_null() && parts_->tool_use;
  jinja::Budget budget;
  try {
    Dict all = parts_->variables;
    all.Set("messages", ReadField("messages", [&] { return ReadMessages(messages); }));
    all.Set("tools", ReadField("tools", [&] { return ReadTools(tools); }));
    all.Set("add_generation_prompt", Value(add_generation_prompt));
    const Value extra = ReadField("chat_template_kwargs", [&] { return ReadVariables(variables); });
    for (const auto& [name, value] : extra.dict()) all.Set(name, value);
    budget.FitToInput();
    return jinja::Render(use_tools ? *parts_->tool_use : parts_->standard, all);
  } catch (const TemplateError& error) {
    throw RequestError("messages",
                       fmt::format("the chat template fails on `messages`, at {}", error.what()));
  }
}

}  // namespace waybill
