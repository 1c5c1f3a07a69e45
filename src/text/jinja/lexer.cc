#include "text/jinja/lexer.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "text/jinja/error.h"
#include "text/jinja/numbers.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace waybill::jinja {
namespace {

using Kind = Token::Kind;

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";

bool Consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool HasAt(std::string_view text, size_t at, std::string_view choices) {
  return at < text.size() && choices.find(text[at]) != kNowhere;
}

// What follows the end of a block or comment at the front of `text`, if one is there.
std::optional<std::string_view> AfterBlockEnd(std::string_view text, std::string_view end) {
  const bool keep = Consume(text, "+");
  const bool strip = !keep && Consume(text, "-");
  if (!Consume(text, end)) return std::nullopt;
  if (strip) return StripLeft(text);
  if (!keep) Consume(text, "\n");
  return text;
}

// What follows the name, if `text` starts with a block of that name.
std::optional<std::string_view> AfterBlockName(std::string_view text, std::string_view name) {
  if (!Consume(text, "{%")) return std::nullopt;
  text = StripLeft(text.substr(HasAt(text, 0, "-+") ? 1 : 0));
  return Consume(text, name) ? std::optional(StripLeft(text)) : std::nullopt;
}

// The end of the digits, with single underscores between them, that start at `at`.
size_t SkipDigits(std::string_view text, size_t at, std::string_view digits = kDigits) {
  while (HasAt(text, at, digits) || (HasAt(text, at, "_") && HasAt(text, at + 1, digits))) ++at;
  return at;
}

// Removes what follows a backslash in a string, and returns what it stands for.
std::string TakeEscape(std::string_view& text) {
  const size_t octal = std::min({text.find_first_not_of("01234567"), text.size(), size_t{3}});
  if (octal > 0) {
    const std::string_view digits = text.substr(0, octal);
    text.remove_prefix(octal);
    return Encode(*ParseInt(digits, 8));
  }
  const std::string_view name = FirstCharacter(text);
  text.remove_prefix(name.size());
  if (name == "\n") return "";
  if (name.size() > 1) return EscapeCharacter(Decode(name)[0]);  // A quirk of Jinja's.
  if (const size_t which = std::string_view("\\'\"abfnrtv").find(name); which != kNowhere) {
    return {"\\'\"\a\b\f\n\r\t\v"[which]};
  }
  if (name == "N") Fail("\\N escapes are not supported");
  const size_t which = std::string_view("xuU").find(name);
  if (which == kNowhere) return std::string("\\").append(name);
  const std::string_view digits = text.substr(0, 2 << which);
  if (digits.size() != 2u << which ||
      digits.find_first_not_of("0123456789abcdefABCDEF") != kNowhere) {
    Fail("a \\{} escape is cut short", name);
  }
  text.remove_prefix(digits.size());
  return Encode(*ParseInt(digits, 16));
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> Run() {
    for (size_t at = FindTag(); at != kNowhere; at = FindTag()) {
      LexTextBeforeTag(at);
      LexTag();
    }
    if (!rest_.empty()) Emit(Kind::kText, rest_.size());
    Emit(Kind::kEnd, 0);
    return std::move(tokens_);
  }

  int line() const { return line_; }

 private:
  size_t position() const { return source_.size() - rest_.size(); }

  // Moves on until `rest` is what is left.
  void SkipTo(std::string_view rest) {
    line_ += std::ranges::count(rest_.substr(0, rest_.size() - rest.size()), '\n');
    rest_ = rest;
  }

  void Emit(Kind kind, size_t bytes) {
    tokens_.push_back({kind, std::string(rest_.substr(0, bytes)), line_});
    SkipTo(rest_.substr(bytes));
  }

  size_t FindTag() const {
    size_t at = rest_.find('{');
    while (at != kNowhere && !HasAt(rest_, at + 1, "{%#")) at = rest_.find('{', at + 1);
    return at;
  }

  void LexTextBeforeTag(size_t bytes) {
    const std::string_view tag = rest_.substr(bytes);
    std::string_view text = rest_.substr(0, bytes);
    if (HasAt(tag, 2, "-")) {
      text = StripRight(text);
    } else if (!HasAt(tag, 2, "+") && tag[1] != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool whole_line = line_start > 0 || position() == 0 || source_[position() - 1] == '\n';
      if (whole_line && Strip(text.substr(line_start)).empty()) text = text.substr(0, line_start);
    }
    if (!text.empty()) Emit(Kind::kText, text.size());
    SkipTo(tag);
  }

  void LexTag() {
    const size_t opening = HasAt(rest_, 2, "-+") ? 3 : 2;
    if (rest_[1] == '#') return SkipComment(opening);
    if (auto after = AfterBlockName(rest_, "raw")) {
      if (Consume(*after, "-%}")) return LexRaw(StripLeft(*after));
      if (Consume(*after, "%}")) return LexRaw(*after);
    }
    const bool is_output = rest_[1] == '{';
    Emit(is_output ? Kind::kOutputBegin : Kind::kBlockBegin, opening);
    for (open_braces_ = 0;; LexToken()) {
      SkipTo(StripLeft(rest_));
      if (rest_.empty()) Fail("the template ends inside a tag");
      if (open_braces_ == 0 && (is_output ? LexOutputEnd() : LexBlockEnd())) return;
    }
  }

  void SkipComment(size_t opening) {
    size_t end = rest_.find("#}", opening);
    if (end == kNowhere) Fail("a comment never ends");
    if (end > opening && HasAt(rest_, end - 1, "-+")) --end;
    SkipTo(*AfterBlockEnd(rest_.substr(end), "#}"));
  }

  void LexRaw(std::string_view body) {
    SkipTo(body);
    for (size_t at = rest_.find("{%"); at != kNowhere; at = rest_.find("{%", at + 1)) {
      const auto after_name = AfterBlockName(rest_.substr(at), "endraw");
      if (const auto after = AfterBlockEnd(after_name.value_or(""), "%}")) {
        LexTextBeforeTag(at);
        return SkipTo(*after);
      }
    }
    Fail("'raw' has no 'endraw'");
  }

  bool LexOutputEnd() {
    const bool strip = rest_.starts_with("-}}");
    if (!strip && !rest_.starts_with("}}")) return false;
    Emit(Kind::kOutputEnd, strip ? 3 : 2);
    if (strip) SkipTo(StripLeft(rest_));
    return true;
  }

  bool LexBlockEnd() {
    const std::optional<std::string_view> after = AfterBlockEnd(rest_, "%}");
    if (!after) return false;
    tokens_.push_back({Kind::kBlockEnd, "%}", line_});
    SkipTo(*after);
    return true;
  }

  void LexToken() {
    if (HasAt(rest_, 0, kDigits)) return LexNumber();
    if (HasAt(rest_, 0, "'\"")) return LexString();
    if (const size_t bytes = NameBytes(); bytes > 0) return Emit(Kind::kName, bytes);
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(symbol)) return Emit(Kind::kSymbol, symbol.size());
    }
    if (!HasAt(rest_, 0, "+-*/%~<>=.,:|()[]{}")) Fail("unexpected '{}'", FirstCharacter(rest_));
    if (rest_[0] == '{') ++open_braces_;
    if (rest_[0] == '}' && open_braces_-- == 0) Fail("unexpected '}}'");
    Emit(Kind::kSymbol, 1);
  }

  size_t NameBytes() const {
    std::string_view after = rest_;
    while (!after.empty() &&
           (after[0] == '_' || IsAlphanumeric(Decode(FirstCharacter(after))[0]))) {
      after.remove_prefix(FirstCharacter(after).size());
    }
    return rest_.size() - after.size();
  }

  void LexNumber() {
    if (rest_[0] == '0' && HasAt(rest_, 1, "xXoObB")) {
      return Emit(Kind::kInteger, SkipDigits(rest_, 2, "0123456789abcdefABCDEF"));
    }
    const size_t whole = SkipDigits(rest_, 0);
    if (source_[position() - 1] == '.') return Emit(Kind::kInteger, whole);  // As in rows.0.1
    size_t end = whole;
    if (HasAt(rest_, end, ".") && HasAt(rest_, end + 1, kDigits)) end = SkipDigits(rest_, end + 1);
    const size_t exponent = end + (HasAt(rest_, end + 1, "+-") ? 2 : 1);
    if (HasAt(rest_, end, "eE") && HasAt(rest_, exponent, kDigits))
      end = SkipDigits(rest_, exponent);
    Emit(end == whole ? Kind::kInteger : Kind::kFloat, end);
  }

  void LexString() {
    const std::string_view quote = rest_.substr(0, 1);
    std::string_view after = rest_.substr(1);
    std::string value;
    while (!Consume(after, quote)) {
      if (after.size() < 2) Fail("a string never ends");
      if (Consume(after, "\\")) {
        value += TakeEscape(after);
      } else {
        value += after[0];
        after.remove_prefix(1);
      }
    }
    tokens_.push_back({Kind::kString, std::move(value), line_});
    SkipTo(after);
  }

  const std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  int open_braces_ = 0;  // While one is open, "}}" closes dictionaries and not the tag.
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  if (!IsUtf8(source)) Fail("it is not valid UTF-8");
  std::string normalized = Replace(Replace(source, "\r\n", "\n", -1), "\r", "\n", -1);
  if (normalized.ends_with('\n')) normalized.pop_back();
  Lexer lexer(normalized);
  try {
    return lexer.Run();
  } catch (const TemplateError& error) {
    Fail("line {}: {}", lexer.line(), error.what());
  }
}

}  // namespace waybill::jinja
