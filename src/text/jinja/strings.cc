#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "text/jinja/limits.h"
#include "text/utf8.h"

namespace waybill::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

char32_t CodePoint(std::string_view character) {
  utf8proc_int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), character.size(), &code);
  return code;
}

bool StartsCharacter(char byte) { return (byte & 0xc0) != 0x80; }

bool InCategories(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  return utf8proc_category(c) >= first && utf8proc_category(c) <= last;
}

bool IsCased(char32_t c) { return InCategories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT); }

bool AllCasedAre(std::string_view text, utf8proc_category_t category) {
  std::u32string cased = Decode(text);
  std::erase_if(cased, [](char32_t c) { return !IsCased(c); });
  return !cased.empty() &&
         std::ranges::all_of(cased, [&](char32_t c) { return utf8proc_category(c) == category; });
}

// A few letters, such as ß and ﬁ, become several in upper case: those that they fold to.
std::u32string Expand(char32_t c) {
  std::array<utf8proc_int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(c, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count < 2 || utf8proc_category(c) == UTF8PROC_CATEGORY_LU) return {c};
  return {folded.begin(), folded.begin() + count};
}

std::string LowerAt(const std::u32string& text, size_t i) {
  if (text[i] == U'İ') return "i\u0307";
  const bool ends_word = i > 0 && IsCased(text[i - 1]) && !IsCased(text[i + 1]);
  return Encode(text[i] == U'Σ' && ends_word ? U'ς' : utf8proc_tolower(text[i]));
}

std::string TitleOf(char32_t c) {
  std::string title;
  for (const char32_t part : Expand(c)) {
    title += Encode(title.empty() ? utf8proc_totitle(part) : part);
  }
  return title;
}

bool IsAmong(std::string_view character, Characters characters) {
  SpendOnItems(1);
  return characters ? FindText(*characters, character) != kNowhere : IsSpace(CodePoint(character));
}

// The bytes up to the first white space, or after the last.
size_t WordBytes(std::string_view text, bool from_right) {
  std::string_view rest = text;
  while (!rest.empty()) {
    const std::string_view character = from_right ? LastCharacter(rest) : FirstCharacter(rest);
    if (IsAmong(character, {})) break;
    rest = rest.substr(from_right ? 0 : character.size(), rest.size() - character.size());
  }
  return text.size() - rest.size();
}

void Push(std::vector<std::string_view>& parts, std::string_view part) {
  CheckItems(parts.size() + 1);
  SpendOnItems(1);
  parts.push_back(part);
}

size_t LineBreakBytes(std::string_view text) {
  if (text.starts_with("\r\n")) return 2;
  const std::string_view character = FirstCharacter(text);
  return IsAmong(character, "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029") ? character.size() : 0;
}

}  // namespace

std::u32string Decode(std::string_view text) {
  SpendOnItems(text.size());
  std::u32string characters;
  for (; !text.empty(); text.remove_prefix(FirstCharacter(text).size())) {
    characters += CodePoint(text);
  }
  return characters;
}

std::string Encode(char32_t character) {
  if (!utf8proc_codepoint_valid(character)) Fail("U+{:X} is no character", uint32_t{character});
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(character, bytes.data())};
}

size_t Length(std::string_view text) {
  Spend(text.size());
  return std::ranges::count_if(text, StartsCharacter);
}

size_t Offset(std::string_view text, size_t index) {
  Spend(std::min(index, text.size()));
  for (size_t at = 0; at < text.size(); ++at) {
    if (StartsCharacter(text[at]) && index-- == 0) return at;
  }
  return text.size();
}

// Unlike the standard library's search, memmem() is linear for any text.
size_t FindText(std::string_view text, std::string_view wanted, size_t from) {
  if (wanted.empty()) return from;
  if (wanted.size() > text.size() - from) return kNowhere;
  const auto* found = static_cast<const char*>(
      memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size()));
  Spend((found != nullptr ? found - text.data() : text.size()) - from + wanted.size());
  return found != nullptr ? found - text.data() : kNowhere;
}

size_t FindLastText(std::string_view text, std::string_view wanted) {
  if (wanted.size() > text.size()) return kNowhere;
  for (size_t at = text.size() - wanted.size(); at != kNowhere; --at) {
    const size_t matched = std::ranges::mismatch(wanted, text.substr(at)).in1 - wanted.begin();
    Spend(2 + matched);
    if (matched == wanted.size()) return at;
  }
  return kNowhere;
}

bool IsSpace(char32_t character) {
  return (character >= '\t' && character <= '\r') || (character >= 0x1c && character <= ' ') ||
         character == 0x85 || InCategories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool IsLetter(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool IsDigit(char32_t character) { return utf8proc_category(character) == UTF8PROC_CATEGORY_ND; }

bool IsAlphanumeric(char32_t character) {
  return IsLetter(character) || InCategories(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool IsPrintable(char32_t character) {
  return character == ' ' || InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool IsLowerCase(std::string_view text) { return AllCasedAre(text, UTF8PROC_CATEGORY_LL); }

bool IsUpperCase(std::string_view text) { return AllCasedAre(text, UTF8PROC_CATEGORY_LU); }

std::string Lower(std::string_view text) {
  const std::u32string characters = Decode(text);
  std::string lower;
  for (size_t i = 0; i < characters.size(); ++i) lower += LowerAt(characters, i);
  return lower;
}

std::string Upper(std::string_view text) {
  std::string upper;
  for (const char32_t c : Decode(text)) {
    for (const char32_t part : Expand(c)) upper += Encode(utf8proc_toupper(part));
  }
  return upper;
}

std::string Capitalize(std::string_view text) {
  const std::u32string characters = Decode(text);
  std::string result;
  for (size_t i = 0; i < characters.size(); ++i) {
    result += i == 0 ? TitleOf(characters[i]) : LowerAt(characters, i);
  }
  return result;
}

std::string Title(std::string_view text) {
  const std::u32string characters = Decode(text);
  std::string result;
  for (size_t i = 0; i < characters.size(); ++i) {
    result += i > 0 && IsCased(characters[i - 1]) ? LowerAt(characters, i) : TitleOf(characters[i]);
  }
  return result;
}

std::string_view StripLeft(std::string_view text, Characters characters) {
  while (!text.empty() && IsAmong(FirstCharacter(text), characters)) {
    text.remove_prefix(FirstCharacter(text).size());
  }
  return text;
}

std::string_view StripRight(std::string_view text, Characters characters) {
  while (!text.empty() && IsAmong(LastCharacter(text), characters)) {
    text.remove_suffix(LastCharacter(text).size());
  }
  return text;
}

std::string_view Strip(std::string_view text, Characters characters) {
  return StripRight(StripLeft(text, characters), characters);
}

std::vector<std::string_view> Split(std::string_view text, Characters separator, int64_t count) {
  if (separator == "") Fail("the separator is empty");
  std::vector<std::string_view> parts;
  for (;; --count) {
    if (!separator) text = StripLeft(text);
    const size_t end =
        separator ? FindText(text, *separator) : WordBytes(text, /*from_right=*/false);
    if (count == 0 || end >= text.size()) break;
    Push(parts, text.substr(0, end));
    text.remove_prefix(end + separator.value_or("").size());
  }
  if (separator || !text.empty()) Push(parts, text);
  return parts;
}

std::vector<std::string_view> SplitRight(std::string_view text, Characters separator,
                                         int64_t count) {
  if (separator == "") Fail("the separator is empty");
  std::vector<std::string_view> parts;
  for (;; --count) {
    if (!separator) text = StripRight(text);
    const size_t at = separator ? FindLastText(text, *separator)
                                : text.size() - WordBytes(text, /*from_right=*/true);
    if (count == 0 || at == (separator ? kNowhere : 0)) break;
    Push(parts, text.substr(at + separator.value_or("").size()));
    text = text.substr(0, at);
  }
  if (separator || !text.empty()) Push(parts, text);
  std::ranges::reverse(parts);
  return parts;
}

std::vector<std::string_view> SplitLines(std::string_view text, bool keep_ends) {
  std::vector<std::string_view> lines;
  for (size_t at = 0; at < text.size();) {
    if (const size_t bytes = LineBreakBytes(text.substr(at)); bytes > 0) {
      Push(lines, text.substr(0, keep_ends ? at + bytes : at));
      text.remove_prefix(at + bytes);
      at = 0;
    } else {
      at += FirstCharacter(text.substr(at)).size();
    }
  }
  if (!text.empty()) Push(lines, text);
  return lines;
}

std::string Replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t count) {
  std::string result;
  for (size_t at = FindText(text, from); count != 0 && at != kNowhere; --count) {
    Append(result, text.substr(0, at));
    Append(result, to);
    text.remove_prefix(at + from.size());
    // The empty string occurs once after each character.
    at = text.empty() ? kNowhere
                      : FindText(text, from, from.empty() ? FirstCharacter(text).size() : 0);
  }
  Append(result, text);
  return result;
}

std::string Repeat(std::string_view text, int64_t count) {
  if (count <= 0) return "";
  const size_t bytes = CheckedProduct(text.size(), count).value_or(SIZE_MAX);
  CheckStringBytes(bytes);
  SpendOnBytes(bytes);
  std::string result(text);
  result.reserve(bytes);
  while (result.size() < bytes) result.append(result, 0, bytes - result.size());
  return result;
}

std::string EscapeHtml(std::string_view text) {
  constexpr std::string_view kSpecial = "&<>'\"";
  constexpr std::array kEntities = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string result;
  for (const char& c : text) {
    const size_t which = kSpecial.find(c);
    Append(result, which == kNowhere ? std::string_view(&c, 1) : kEntities[which]);
  }
  return result;
}

}  // namespace waybill::jinja
