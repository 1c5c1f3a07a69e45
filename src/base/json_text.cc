#include "base/json_text.h"

#include <fmt/format.h>

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "base/errors.h"
#include "base/json_integer.h"

namespace waybill {
namespace {

void CheckDepth(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size() && depth >= 0; ++at) {
    const char byte = text[at];
    if (byte == '"') in_string = !in_string;
    if (in_string) {
      at += byte == '\\';
    } else if (byte == ']' || byte == '}') {
      --depth;
    } else if ((byte == '[' || byte == '{') && ++depth > kMaxJsonDepth) {
      throw Error(fmt::format("it is nested over {} deep", kMaxJsonDepth));
    }
  }
}

std::string QuoteNonFinite(std::string_view text) {
  std::string quoted;
  bool in_string = false;
  while (!text.empty()) {
    size_t length = in_string && text.front() == '\\' ? 2 : 1;
    if (text.front() == '"') in_string = !in_string;
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (in_string || !text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    const std::string_view piece = text.substr(0, length);
    quoted.append(quote).append(piece).append(quote);
    text.remove_prefix(piece.size());
  }
  return quoted;
}

// Of "[json.exception.parse_error.101] parse error at line 1, column 2: ...; last read: '...'".
std::string_view CauseOf(std::string_view message) {
  message.remove_prefix(message.find(' ') + 1);
  return message.substr(0, message.find("; last read"));
}

}  // namespace

nlohmann::json ParseJson(std::string_view text) {
  CheckDepth(text);
  nlohmann::json json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_discarded()) return json;
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) throw Error("it is empty");
  try {
    return nlohmann::json::parse(QuoteNonFinite(text));
  } catch (const nlohmann::json::exception& error) {
    throw Error(std::string(CauseOf(error.what())));
  }
}

nlohmann::json ParseJsonFlag(std::string_view flag, std::string_view text,
                             std::string_view example) {
  nlohmann::json json;
  try {
    json = ParseJson(text);
    if (!json.is_object()) throw Error(fmt::format("it is a JSON {}", json.type_name()));
  } catch (const Error& error) {
    throw ConfigError(fmt::format("{} is not a JSON object ({}); write, for example, '{}'", flag,
                                  error.what(), example));
  }
  for (nlohmann::json& value : json) {
    const double number = value.is_number_float() ? value.get<double>() : -1;
    if (number >= 0 && IsWhole(number)) value = static_cast<uint64_t>(number);
  }
  return json;
}

}  // namespace waybill
