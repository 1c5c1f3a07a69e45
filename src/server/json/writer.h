#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/ids.h"

namespace waybill {

// Writes compact JSON straight into a string, since a tree of a reply's log-probabilities would
// take many times its text. The caller keeps the brackets balanced.
class JsonWriter {
 public:
  JsonWriter& BeginObject() { return Value("{", /*complete=*/false); }
  JsonWriter& BeginList() { return Value("[", /*complete=*/false); }
  JsonWriter& EndObject() { return End('}'); }
  JsonWriter& EndList() { return End(']'); }
  JsonWriter& Key(std::string_view key);

  JsonWriter& Null() { return Value("null"); }
  JsonWriter& Bool(bool value) { return Value(value ? "true" : "false"); }
  JsonWriter& Int(int64_t value);
  // Requires a finite value.
  JsonWriter& Number(double value);
  // Bytes that are not UTF-8 become U+FFFD.
  JsonWriter& String(std::string_view bytes);
  JsonWriter& Tokens(std::span<const TokenId> tokens);
  // Requires one whole JSON value.
  JsonWriter& Raw(std::string_view value) { return Value(value); }

  std::string Take() { return std::move(text_); }

 private:
  JsonWriter& Value(std::string_view text, bool complete = true);
  JsonWriter& End(char bracket);

  std::string text_;
  bool needs_comma_ = false;
};

}  // namespace waybill
