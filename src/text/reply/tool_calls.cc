#include "text/reply/tool_calls.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

namespace waybill {
namespace {

using Json = nlohmann::ordered_json;

struct JsonType {
  std::string_view name;  // In a schema.
  std::string_view first_bytes;
  unsigned bit;
};

constexpr unsigned kString = 1;
constexpr unsigned kInteger = 2;
constexpr unsigned kFraction = 64;
constexpr auto kTypes = std::to_array<JsonType>({{"string", "\"", kString},
                                                 {"number", "", kInteger | kFraction},
                                                 {"integer", "-0123456789", kInteger},
                                                 {"boolean", "tf", 4},
                                                 {"null", "n", 8},
                                                 {"array", "[", 16},
                                                 {"object", "{", 32}});

std::string_view Trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kJsonSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kJsonSpace) + 1);
}

unsigned TypeNamed(std::string_view name) {
  const auto type = std::ranges::find(kTypes, name, &JsonType::name);
  return type == kTypes.end() ? 0 : type->bit;
}

// 0 unless `text`, which is trimmed, is one JSON value. The library alone would stop at a NUL.
unsigned TypeOf(std::string_view text) {
  if (text.empty() || text.find('\0') != std::string_view::npos || !Json::accept(text)) return 0;
  for (const JsonType& type : kTypes) {
    if (type.first_bytes.find(text.front()) == std::string_view::npos) continue;
    const bool fraction = type.bit == kInteger && text.find_first_of(".eE") != text.npos;
    return fraction ? kFraction : type.bit;
  }
  return 0;
}

std::string Quoted(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

const Json& Member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

using Definitions = std::map<std::string, unsigned>;

// The longest chain of $ref that is sure to be followed, as from an alias of a union to an enum.
constexpr int kMaxReferences = 4;

// 0 if the schema does not say. The depth is that of a request, which is bounded.
unsigned AllowedTypes(const Json& schema, const Definitions& definitions) {
  unsigned types = 0;
  for (const Json& name : Member(schema, "type")) {  // A lone name is its own range.
    if (name.is_string()) types |= TypeNamed(name.get_ref<const std::string&>());
  }
  for (const Json& value : Member(schema, "enum")) types |= TypeNamed(value.type_name());
  if (schema.contains("const")) types |= TypeNamed(Member(schema, "const").type_name());
  for (const std::string_view key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& part : Member(schema, key)) types |= AllowedTypes(part, definitions);
  }
  if (const Json& reference = Member(schema, "$ref"); reference.is_string()) {
    const auto found = definitions.find(reference.get_ref<const std::string&>());
    if (found != definitions.end()) types |= found->second;
  }
  return types;
}

// A list's items, or an object's keys and values in turn. Requires a valid, trimmed one.
std::vector<std::string_view> PartsOf(std::string_view container) {
  std::vector<std::string_view> parts;
  JsonNesting nesting;
  for (size_t at = 0, start = 1; at < container.size(); ++at) {
    const char byte = container[at];
    nesting.Take(byte);
    const bool separates = nesting.depth() == 1 && (byte == ',' || byte == ':');
    if (nesting.in_string() || (!separates && nesting.depth() > 0)) continue;
    const std::string_view part = Trimmed(container.substr(start, at - start));
    if (!part.empty()) parts.push_back(part);
    start = at + 1;
  }
  return parts;
}

// Any other key would be lost, so it makes the call malformed. Requires valid, trimmed JSON.
std::optional<ToolCall> ReadJsonCall(std::string_view object) {
  if (!object.starts_with('{')) return std::nullopt;
  std::string_view name;
  std::string_view arguments;
  const std::vector<std::string_view> parts = PartsOf(object);
  for (size_t i = 0; i < parts.size(); i += 2) {
    if (parts[i] != R"("name")" && parts[i] != R"("arguments")") return std::nullopt;
    std::string_view& value = parts[i] == R"("name")" ? name : arguments;
    if (!std::exchange(value, parts[i + 1]).empty()) return std::nullopt;
  }
  if (arguments.empty()) arguments = "{}";
  if (!name.starts_with('"') || name == R"("")" || !arguments.starts_with('{')) return std::nullopt;
  return ToolCall{Json::parse(name).get<std::string>(), std::string(arguments)};
}

std::vector<ToolCall> ReadJsonCalls(std::string_view json, bool is_list) {
  if (TypeOf(json) == 0 || json.starts_with('[') != is_list) return {};
  std::vector<ToolCall> calls;
  for (const std::string_view item : is_list ? PartsOf(json) : std::vector{json}) {
    std::optional<ToolCall> call = ReadJsonCall(item);
    if (!call) return {};
    calls.push_back(std::move(*call));
  }
  return calls;
}

// Takes `open`, a text and `close` from the front of `rest`, and gives the text.
std::optional<std::string_view> TakeTagged(std::string_view& rest, std::string_view open,
                                           std::string_view close) {
  const size_t end = rest.find(close);
  if (!rest.starts_with(open) || end == std::string_view::npos) return std::nullopt;
  const std::string_view text = rest.substr(open.size(), end - open.size());
  rest = Trimmed(rest.substr(end + close.size()));
  return text;
}

std::vector<ToolCall> ReadKeyValueCall(std::string_view body, const ArgumentTypes& types) {
  const std::string_view name = body.substr(0, body.find_first_of("<{\" \t\r\n"));
  if (name.empty()) return {};
  std::string members;
  for (std::string_view rest = Trimmed(body.substr(name.size())); !rest.empty();) {
    const auto key = TakeTagged(rest, tag::kKey, tag::kEndKey);
    const auto value = TakeTagged(rest, tag::kValue, tag::kEndValue);
    if (!key || !value) return {};
    if (!members.empty()) members += ", ";
    members += Quoted(*key) + ": " + types.ToJson(name, *key, *value);
  }
  return {{std::string(name), "{" + members + "}"}};
}

}  // namespace

void JsonNesting::Take(char byte) {
  const bool escaped = std::exchange(escaped_, false);
  if (in_string_) {
    // No string holds a bare newline, so a missing quote spoils nothing beyond its line.
    in_string_ = byte != '\n' && (escaped || byte != '"');
    escaped_ = byte == '\\' && !escaped;
    return;
  }
  in_string_ = byte == '"';
  if (byte == '{' || byte == '[') ++depth_;
  if (byte == '}' || byte == ']') --depth_;
}

ArgumentTypes::ArgumentTypes(const Json& tools) {
  for (const Json& tool : tools) {
    const Json& function = tool.contains("function") ? Member(tool, "function") : tool;
    const Json& name = Member(function, "name");
    if (!name.is_string()) continue;
    const Json& parameters = Member(function, "parameters");
    Definitions definitions;
    for (int pass = 0; pass < kMaxReferences; ++pass) {
      for (const std::string place : {"$defs", "definitions"}) {
        const std::string prefix = "#/" + place + "/";
        for (const auto& entry : Member(parameters, place).items()) {
          definitions[prefix + entry.key()] = AllowedTypes(entry.value(), definitions);
        }
      }
    }
    ByName<unsigned>& types = types_[name.get<std::string>()];
    for (const auto& entry : Member(parameters, "properties").items()) {
      types[entry.key()] = AllowedTypes(entry.value(), definitions);
    }
  }
}

std::string ArgumentTypes::ToJson(std::string_view tool, std::string_view key,
                                  std::string_view text) const {
  unsigned allowed = 0;
  if (const auto arguments = types_.find(tool); arguments != types_.end()) {
    const auto argument = arguments->second.find(key);
    if (argument != arguments->second.end()) allowed = argument->second;
  }
  const unsigned type = TypeOf(Trimmed(text)) & ~kString;
  const bool is_json = type != 0 && ((allowed & type) != 0 || (allowed & kString) == 0);
  return is_json ? std::string(Trimmed(text)) : Quoted(text);
}

std::vector<ToolCall> ReadCalls(CallSyntax syntax, std::string_view body,
                                const ArgumentTypes& types) {
  if (syntax == CallSyntax::kKeyValue) return ReadKeyValueCall(Trimmed(body), types);
  return ReadJsonCalls(Trimmed(body), syntax == CallSyntax::kJsonList);
}

}  // namespace waybill
