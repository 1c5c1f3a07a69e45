#include "text/jinja/printing.h"

#include <fmt/format.h>

#include <utility>

#include "text/jinja/dict.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

void AppendRepr(std::string& out, const Value& value);

void AppendQuoted(std::string& out, const std::string& text) {
  const auto has = [&](char c) { return text.find(c) != std::string::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  out += quote;
  for (const char32_t c : Decode(text)) {
    if (c == static_cast<char32_t>(quote) || c == '\\') out += '\\';
    if (const size_t which = std::u32string_view(U"\t\n\r").find(c); which != std::string::npos) {
      out += {'\\', "tnr"[which]};
    } else {
      Append(out, IsPrintable(c) ? Encode(c) : EscapeCharacter(c));
    }
  }
  out += quote;
}

void AppendItems(std::string& out, std::string_view open, const Items& items,
                 std::string_view close) {
  Append(out, open);
  std::string_view separator;
  for (const Value& item : items) {
    Append(out, std::exchange(separator, ", "));
    AppendRepr(out, item);
  }
  Append(out, close);
}

void AppendDict(std::string& out, const Dict& dict) {
  Append(out, "{");
  std::string_view separator;
  for (const auto& [key, value] : dict) {
    Append(out, std::exchange(separator, ", "));
    AppendRepr(out, key);
    Append(out, ": ");
    AppendRepr(out, value);
  }
  Append(out, "}");
}

void AppendRepr(std::string& out, const Value& value) {
  switch (value.type()) {
    case Type::kUndefined:
    case Type::kNone:
      return Append(out, value.type_name());
    case Type::kBool:
      return Append(out, value.truth() ? "True" : "False");
    case Type::kInt:
      return Append(out, IntText(value.integer()));
    case Type::kFloat:
      return Append(out, FloatText(value.number()));
    case Type::kString:
      if (value.is_markup()) return AppendItems(out, "Markup(", {Value(value.string())}, ")");
      return AppendQuoted(out, value.string());
    case Type::kList:
      return AppendItems(out, "[", value.items(), "]");
    case Type::kTuple:
      return AppendItems(out, "(", value.items(), value.items().size() == 1 ? ",)" : ")");
    case Type::kDictKeys:
    case Type::kDictValues:
    case Type::kDictItems:
      Append(out, value.type_name());
      return AppendItems(out, "([", value.items(), "])");
    case Type::kDict:
      return AppendDict(out, value.dict());
    case Type::kRange:
    case Type::kGenerator:
      Fail("cannot print a {}; pass it through `list` or `join`", value.type_name());
    case Type::kObject:
      Fail("cannot print a {}", value.type_name());
  }
}

}  // namespace

std::string Str(const Value& value) {
  if (value.is_string()) return value.string();
  return value.is_undefined() ? "" : Repr(value);
}

std::string Repr(const Value& value) {
  std::string text;
  AppendRepr(text, value);
  return text;
}

std::string EscapeCharacter(char32_t character) {
  const uint32_t code = character;
  if (code <= 0xff) return fmt::format("\\x{:02x}", code);
  return code <= 0xffff ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

}  // namespace waybill::jinja
