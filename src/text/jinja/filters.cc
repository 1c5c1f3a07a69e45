#include "text/jinja/filters.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "text/jinja/formatting.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/sequence_filters.h"
#include "text/jinja/strings.h"
#include "text/jinja/to_json.h"

namespace waybill::jinja {
namespace {

template <auto Function>
Value OfText(const Value& value, const Arguments& arguments) {
  arguments.RequireNone();
  return Value(Function(Str(value)));
}

Value Default(const Value& value, const Arguments& arguments) {
  const auto [fallback, if_false] =
      arguments.Bind({{"default_value", Value("")}, {"boolean", Value()}});
  return value.is_undefined() || (if_false.truth() && !value.truth()) ? fallback : value;
}

Value AsString(const Value& value) { return value.is_string() ? value : Value(Str(value)); }

Value Trim(const Value& value, const Arguments& arguments) {
  const auto [characters] = arguments.Bind({{"chars", Value()}});
  return Value(Strip(Str(value), characters.is_none() ? Characters() : characters.string()));
}

Value Replaced(const Value& value, const Arguments& arguments) {
  const auto [from, to, count] = arguments.Bind({{"old"}, {"new"}, {"count", Value()}});
  return Value(Replace(Str(value), Str(from), Str(to), count.is_none() ? -1 : count.index()));
}

Value Formatted(const Value& format, const Arguments& arguments) {
  if (arguments.keywords.size() == 0) {
    return Value(FormatPercent(Str(format), Value(arguments.positional, Type::kTuple)));
  }
  if (!arguments.positional.empty()) Fail("format takes names or positions, not both");
  return Value(FormatPercent(Str(format), Value(arguments.keywords)));
}

// Unlike str.title(), this starts a word only after white space, a hyphen or an opening bracket.
std::string TitleWords(std::string_view text) {
  std::string title;
  bool starts_word = true;
  for (const char32_t c : Decode(text)) {
    title += starts_word ? Upper(Encode(c)) : Lower(Encode(c));
    starts_word = IsSpace(c) || std::u32string_view(U"-({[<").find(c) != std::string::npos;
  }
  return title;
}

size_t CountWords(std::string_view text) {
  size_t words = 0;
  bool in_word = false;
  for (const char32_t c : Decode(text)) {
    const bool was_in_word = std::exchange(in_word, IsAlphanumeric(c) || c == '_');
    if (in_word && !was_in_word) ++words;
  }
  return words;
}

Value Center(const Value& value, const Arguments& arguments) {
  const int64_t width = arguments.Bind({{"width", Value(80)}})[0].index();
  const std::string text = Str(value);
  const int64_t padding = std::max<int64_t>(width - Length(text), 0);
  const int64_t before = padding / 2 + (padding & width & 1);
  return Value(Repeat(" ", before) + text + Repeat(" ", padding - before));
}

Value Indent(const Value& value, const Arguments& arguments) {
  const auto [width, first, blank] =
      arguments.Bind({{"width", Value(4)}, {"first", Value()}, {"blank", Value()}});
  const std::string indent = width.is_string() ? width.string() : Repeat(" ", width.index());
  const std::string text = value.string() + '\n';
  std::string out = first.truth() ? indent : "";
  bool later_line = false;
  for (const std::string_view line : SplitLines(text, /*keep_ends=*/false)) {
    if (std::exchange(later_line, true)) {
      Append(out, blank.truth() || !line.empty() ? '\n' + indent : "\n");
    }
    Append(out, line);
  }
  return Value(std::move(out));
}

Value Shorten(const Value& value, const Arguments& arguments) {
  const auto [length, kill_words, end, leeway] = arguments.Bind({{"length", Value(255)},
                                                                 {"killwords", Value()},
                                                                 {"end", Value("...")},
                                                                 {"leeway", Value(5)}});
  const std::string_view text = value.string();
  const int64_t kept = length.index() - Length(end.string());
  if (kept < 0) Fail("truncate's length is less than that of its end");
  if (std::cmp_less_equal(Length(text), length.index() + leeway.index())) return value;
  std::string_view start = text.substr(0, Offset(text, kept));
  if (!kill_words.truth()) start = start.substr(0, start.rfind(' '));
  return Value(std::string(start) + end.string());
}

std::optional<double> FloatOf(const Value& value) {
  value.RequireDefined();
  if (value.is_number()) return value.number();
  return value.is_string() ? ParseFloat(value.string()) : std::nullopt;
}

Value AsFloat(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({{"default", Value(0.0)}});
  const std::optional<double> number = FloatOf(value);
  return number ? Value(*number) : fallback;
}

Value AsInt(const Value& value, const Arguments& arguments) {
  const auto [fallback, base] = arguments.Bind({{"default", Value(0)}, {"base", Value(10)}});
  if (value.is_integer()) return Value(value.integer());
  if (value.is_string()) {
    if (const auto integer = ParseInt(value.string(), base.index())) return Value(*integer);
  }
  const std::optional<double> number = FloatOf(value);
  return number && std::isfinite(*number) ? Value(Truncate(*number)) : fallback;
}

Value Absolute(const Value& value) {
  return std::signbit(value.number()) ? Negate(value) : Affirm(value);
}

Value Round(const Value& value, const Arguments& arguments) {
  const auto [precision, method] =
      arguments.Bind({{"precision", Value(0)}, {"method", Value("common")}});
  const double scale = std::pow(10.0, std::abs(precision.index()));
  const bool fraction = precision.index() >= 0;
  const double scaled = fraction ? value.number() * scale : value.number() / scale;
  // Adding zero makes -0.0 positive, as Python's passing through an integer does.
  const auto unscale = [&](double whole) {
    return (fraction ? whole / scale : whole * scale) + 0.0;
  };
  if (method.string() == "ceil") return Value(unscale(std::ceil(scaled)));
  if (method.string() == "floor") return Value(unscale(std::floor(scaled)));
  if (method.string() != "common") Fail("round's method is 'common', 'ceil' or 'floor'");
  if (!fraction) {
    const double rounded = unscale(std::nearbyint(scaled));
    return value.is_integer() ? Value(Truncate(rounded)) : Value(rounded);
  }
  if (value.is_integer()) return Affirm(value);
  // Through decimal text, since scaling would round once too often.
  return Value(*ParseFloat(FormatPercent("%." + IntText(precision.integer()) + "f", value)));
}

constexpr Builtin kScalarFilters[] = {
    {"abs", Nullary<Absolute>},
    {"capitalize", OfText<Capitalize>},
    {"center", Center},
    {"d", Default},
    {"default", Default},
    {"e", Nullary<Escaped>},
    {"escape", Nullary<Escaped>},
    {"float", AsFloat},
    {"format", Formatted},
    {"indent", Indent},
    {"int", AsInt},
    {"lower", OfText<Lower>},
    {"replace", Replaced},
    {"round", Round},
    {"safe", OfText<Value::Markup>},
    {"string", Nullary<AsString>},
    {"title", OfText<TitleWords>},
    {"tojson", ToJson},
    {"trim", Trim},
    {"truncate", Shorten},
    {"upper", OfText<Upper>},
    {"wordcount", OfText<CountWords>},
};

}  // namespace

const Builtin* FindFilter(std::string_view name) {
  const Builtin* filter = FindBuiltin(kScalarFilters, name);
  return filter != nullptr ? filter : FindBuiltin(SequenceFilters(), name);
}

Value ApplyFilter(std::string_view name, const Value& value, const Arguments& arguments) {
  const Builtin* filter = FindFilter(name);
  if (filter == nullptr) Fail("there is no filter named '{}'", name);
  return filter->apply(value, arguments);
}

}  // namespace waybill::jinja
