#include "text/jinja/to_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

struct Style {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string ScalarText(const Value& value) {
  if (value.is_none()) return "null";
  if (value.type() == Type::kBool) return value.truth() ? "true" : "false";
  if (!value.is_number()) value.FailExpecting("a value that JSON can hold");
  if (std::isnan(value.number())) return "NaN";
  if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
  return Repr(value);
}

std::string Escape(uint32_t code) {
  const size_t which = std::u32string_view(U"\"\\\b\f\n\r\t").find(code);
  if (which != std::string::npos) return {'\\', "\"\\bfnrt"[which]};
  if (code <= 0xffff) return fmt::format("\\u{:04x}", code);
  return Escape(0xd800 + ((code - 0x10000) >> 10)) + Escape(0xdc00 + (code & 0x3ff));
}

class Writer {
 public:
  explicit Writer(Style style) : style_(std::move(style)) {}

  void Write(const Value& value, int depth) {
    if (value.is_string()) return WriteString(value.string());
    if (value.is_dict()) return WriteDict(value.dict(), depth);
    if (value.type() != Type::kList && value.type() != Type::kTuple) {
      return Append(out_, ScalarText(value));
    }
    const Items& items = value.items();
    WriteContainer("[]", items.size(), depth, [&](size_t i) { Write(items[i], depth + 1); });
  }

  std::string Take() { return std::move(out_); }

 private:
  void WriteString(std::string_view text) {
    out_ += '"';
    for (const char32_t c : Decode(text)) {
      const bool plain = c >= ' ' && c != '"' && c != '\\' && (c <= '~' || !style_.ensure_ascii);
      Append(out_, plain ? Encode(c) : Escape(c));
    }
    out_ += '"';
  }

  void WriteDict(const Dict& dict, int depth) {
    std::vector<const Dict::Entry*> entries;
    for (const Dict::Entry& entry : dict) entries.push_back(&entry);
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries, [](auto* a, auto* b) { return Order(a->key, b->key) < 0; });
    }
    WriteContainer("{}", entries.size(), depth, [&](size_t i) {
      const auto& [key, value] = *entries[i];
      WriteString(key.is_string() ? key.string() : ScalarText(key));
      Append(out_, style_.key_separator);
      Write(value, depth + 1);
    });
  }

  void WriteContainer(std::string_view brackets, size_t size, int depth, const auto& write_item) {
    out_ += brackets[0];
    for (size_t i = 0; i < size; ++i) {
      if (i > 0) Append(out_, style_.item_separator);
      BreakLine(depth + 1);
      write_item(i);
    }
    if (size > 0) BreakLine(depth);
    out_ += brackets[1];
  }

  void BreakLine(int depth) {
    if (style_.indent) Append(out_, '\n' + Repeat(*style_.indent, depth));
  }

  const Style style_;
  std::string out_;
};

}  // namespace

Value ToJson(const Value& value, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.Bind({{"ensure_ascii", Value()},
                      {"indent", Value()},
                      {"separators", Value()},
                      {"sort_keys", Value()}});
  Style style{.ensure_ascii = ensure_ascii.truth(), .sort_keys = sort_keys.truth()};
  if (!indent.is_none()) {
    style.indent = indent.is_string() ? indent.string() : Repeat(" ", indent.index());
    style.item_separator = ",";
  }
  if (!separators.is_none()) {
    if (separators.items().size() != 2) Fail("tojson needs two separators");
    style.item_separator = separators.items()[0].string();
    style.key_separator = separators.items()[1].string();
  }
  Writer writer(std::move(style));
  writer.Write(value, 0);
  return Value(writer.Take());
}

}  // namespace waybill::jinja
