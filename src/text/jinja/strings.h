// Python's operations on str, over valid UTF-8. Lengths and indices count code points.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace waybill::jinja {

std::u32string Decode(std::string_view text);
// Throws TemplateError for a surrogate, or a number that is no code point.
std::string Encode(char32_t character);

size_t Length(std::string_view text);
// The bytes before the character at `index`; all of them if there is none.
size_t Offset(std::string_view text, size_t index);

// The byte at which the first or last `wanted` starts, or npos.
size_t FindText(std::string_view text, std::string_view wanted, size_t from = 0);
size_t FindLastText(std::string_view text, std::string_view wanted);

bool IsSpace(char32_t character);
bool IsLetter(char32_t character);
bool IsDigit(char32_t character);
bool IsAlphanumeric(char32_t character);
bool IsPrintable(char32_t character);
// Whether there is a cased letter, and all such are of the one case.
bool IsLowerCase(std::string_view text);
bool IsUpperCase(std::string_view text);

std::string Lower(std::string_view text);
std::string Upper(std::string_view text);
std::string Capitalize(std::string_view text);
std::string Title(std::string_view text);

// Where this is empty, white space is meant.
using Characters = std::optional<std::string_view>;

std::string_view StripLeft(std::string_view text, Characters characters = {});
std::string_view StripRight(std::string_view text, Characters characters = {});
std::string_view Strip(std::string_view text, Characters characters = {});

// A negative `count` of splits or replacements sets no limit.
std::vector<std::string_view> Split(std::string_view text, Characters separator, int64_t count);
std::vector<std::string_view> SplitRight(std::string_view text, Characters separator,
                                         int64_t count);
std::vector<std::string_view> SplitLines(std::string_view text, bool keep_ends);
std::string Replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t count);

std::string Repeat(std::string_view text, int64_t count);
std::string EscapeHtml(std::string_view text);

}  // namespace waybill::jinja
