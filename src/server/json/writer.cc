#include "server/json/writer.h"

#include <fmt/format.h>

#include <iterator>

#include "text/utf8.h"

namespace waybill {

JsonWriter& JsonWriter::Key(std::string_view key) {
  String(key);
  text_ += ':';
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::Int(int64_t value) { return Value(fmt::format_int(value).c_str()); }

JsonWriter& JsonWriter::Number(double value) {
  const std::string digits = fmt::to_string(value);
  Value(digits);
  if (digits.find_first_of(".e") == std::string::npos) text_ += ".0";  // Python reads a float.
  return *this;
}

JsonWriter& JsonWriter::String(std::string_view bytes) {
  Value("\"");
  for (const char c : RepairUtf8(bytes)) {
    if (c == '\n') {
      text_ += "\\n";
    } else if (static_cast<unsigned char>(c) < ' ') {
      fmt::format_to(std::back_inserter(text_), "\\u{:04x}", static_cast<int>(c));
    } else {
      if (c == '"' || c == '\\') text_ += '\\';
      text_ += c;
    }
  }
  text_ += '"';
  return *this;
}

JsonWriter& JsonWriter::Tokens(std::span<const TokenId> tokens) {
  BeginList();
  for (const TokenId token : tokens) Int(token);
  return EndList();
}

JsonWriter& JsonWriter::Value(std::string_view text, bool complete) {
  if (needs_comma_) text_ += ',';
  text_ += text;
  needs_comma_ = complete;
  return *this;
}

JsonWriter& JsonWriter::End(char bracket) {
  text_ += bracket;
  needs_comma_ = true;
  return *this;
}

}  // namespace waybill
