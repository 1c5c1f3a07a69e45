#include "text/jinja/formatting.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

constexpr int kMaxWidth = 1 << 20;

struct Spec {
  char fill = ' ';
  char align = 0;  // One of <>^, or = to pad between the sign and the digits.
  char sign = 0;
  int width = 0;
  std::optional<int> precision;
  char type = 0;
};

bool IsOneOf(char c, std::string_view choices) { return choices.find(c) != std::string_view::npos; }

// Removes and returns the first byte if it is one of `choices`; else returns 0.
char TakeOneOf(std::string_view& text, std::string_view choices) {
  if (text.empty() || !IsOneOf(text.front(), choices)) return 0;
  const char taken = text.front();
  text.remove_prefix(1);
  return taken;
}

// Removes the text up to `end`, and `end` too.
std::string_view TakeUntil(std::string_view& text, char end) {
  const size_t at = text.find(end);
  if (at == std::string_view::npos) Fail("a format lacks its '{}'", end);
  const std::string_view taken = text.substr(0, at);
  text.remove_prefix(at + 1);
  return taken;
}

int TakeNumber(std::string_view& text) {
  int number = 0;
  while (const char digit = TakeOneOf(text, "0123456789")) {
    number = number * 10 + (digit - '0');
    if (number > kMaxWidth) Fail("a number in a format is over {}", kMaxWidth);
  }
  return number;
}

void TakeSizeAndType(std::string_view& text, Spec& spec) {
  spec.width = TakeNumber(text);
  if (TakeOneOf(text, ".") != 0) spec.precision = TakeNumber(text);
  spec.type = TakeOneOf(text, "srdiboxXeEfFgG");
}

std::string NumberText(const Value& value, const Spec& spec) {
  std::string text;
  if (IsOneOf(spec.type, "diboxX")) {
    const char type = spec.type == 'i' ? 'd' : spec.type;
    text = fmt::format(fmt::runtime(std::string("{:") + type + '}'), value.integer());
  } else if (IsOneOf(spec.type, "eEfFgG")) {
    text = fmt::format(fmt::runtime(std::string("{:.{}") + spec.type + '}'), value.number(),
                       spec.precision.value_or(6));
  } else if (spec.type == 0 && !spec.precision) {
    text = Str(value);
  } else {
    Fail("a number's format needs a type such as 'd' or 'f'");
  }
  return IsOneOf(spec.sign, "+ ") && !text.starts_with('-') ? spec.sign + text : text;
}

std::string Apply(const Value& value, const Spec& spec) {
  const bool is_text = !value.is_number() && (spec.type == 0 || spec.type == 's');
  std::string text = is_text ? Str(value) : NumberText(value, spec);
  if (is_text && spec.precision) text.resize(Offset(text, *spec.precision));
  const size_t padding = spec.width - std::min<size_t>(spec.width, Length(text));
  const char align = spec.align != 0 ? spec.align : (is_text ? '<' : '>');
  if (align == '=') return text.insert(IsOneOf(text[0], "+- ") ? 1 : 0, padding, spec.fill);
  const size_t before = align == '<' ? 0 : padding / (align == '^' ? 2 : 1);
  return std::string(before, spec.fill) + text + std::string(padding - before, spec.fill);
}

// Takes what follows a '%' and its key.
std::string ApplyPercent(std::string_view& format, Value value) {
  Spec spec{.align = '>'};
  bool zeros = false;
  while (const char flag = TakeOneOf(format, "-+ 0")) {
    if (flag == '-') spec.align = '<';
    if (flag == '0') zeros = true;
    if (flag == '+' || flag == ' ') spec.sign = flag;
  }
  TakeSizeAndType(format, spec);
  if (spec.type == 0 || spec.type == 'b') Fail("a '%' starts a format that is not supported");
  if (IsOneOf(spec.type, "sr")) {
    value = Value(spec.type == 's' ? Str(value) : Repr(value));
    spec.type = 's';
  } else if (zeros && spec.align == '>') {
    spec.fill = '0';
    spec.align = '=';
  }
  if (IsOneOf(spec.type, "di") && !value.is_integer()) value = Value(Truncate(value.number()));
  return Apply(value, spec);
}

// Takes what follows a field's name.
std::string ApplyBraces(std::string_view field, Value value) {
  const std::string_view whole = field;
  if (TakeOneOf(field, "!") != 0) {
    value = Value(TakeOneOf(field, "rs") == 'r' ? Repr(value) : Str(value));
  }
  TakeOneOf(field, ":");
  Spec spec;
  if (field.size() > 1 && IsOneOf(field[1], "<>^=")) spec.fill = TakeOneOf(field, field);
  spec.align = TakeOneOf(field, "<>^=");
  spec.sign = TakeOneOf(field, "+- ");
  if (TakeOneOf(field, "0") != 0) {
    spec.fill = '0';
    if (spec.align == 0 && value.is_number()) spec.align = '=';
  }
  TakeSizeAndType(field, spec);
  if (!field.empty()) Fail("the format '{}' is not supported", whole);
  return Apply(value, spec);
}

const Value& Named(const Dict& values, std::string_view name) {
  const Value* value = values.Find(name);
  if (value == nullptr) Fail("a format has no value for '{}'", name);
  return *value;
}

const Value& Numbered(const Items& values, size_t number) {
  if (number >= values.size()) Fail("a format has more fields than values");
  return values[number];
}

}  // namespace

std::string FormatPercent(std::string_view format, const Value& values) {
  SpendOnItems(format.size());
  const Items items = values.type() == Type::kTuple ? values.items() : Items{values};
  size_t used = 0;
  std::string out;
  while (format.find('%') != std::string_view::npos) {
    Append(out, TakeUntil(format, '%'));
    if (TakeOneOf(format, "%") != 0) {
      Append(out, "%");
      continue;
    }
    const Value& value = TakeOneOf(format, "(") != 0 ? Named(values.dict(), TakeUntil(format, ')'))
                                                     : Numbered(items, used++);
    Append(out, ApplyPercent(format, value));
  }
  if (used < items.size() && !values.is_dict()) Fail("a format has fewer fields than values");
  Append(out, format);
  return out;
}

std::string FormatBraces(std::string_view format, const Arguments& arguments) {
  SpendOnItems(format.size());
  size_t next = 0;
  std::string out;
  for (size_t at = 0; (at = format.find_first_of("{}")) != std::string_view::npos;) {
    Append(out, format.substr(0, at));
    const std::string_view brace = format.substr(at, 1);
    format.remove_prefix(at + 1);
    if (TakeOneOf(format, brace) != 0) {
      Append(out, brace);
      continue;
    }
    if (brace == "}") Fail("a format has a single '}}'");
    const std::string_view field = TakeUntil(format, '}');
    const std::string_view name = field.substr(0, field.find_first_of("!:"));
    std::string_view after_digits = name;
    const size_t number = name.empty() ? next++ : TakeNumber(after_digits);
    const Value& value = after_digits.empty() ? Numbered(arguments.positional, number)
                                              : Named(arguments.keywords, name);
    Append(out, ApplyBraces(field.substr(name.size()), value));
  }
  Append(out, format);
  return out;
}

}  // namespace waybill::jinja
