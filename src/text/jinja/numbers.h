// Python's conversions between numbers and text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace waybill::jinja {

// Python's integers have no bound. These hold any that a request's JSON can, and never wrap.
using Int = __int128;

// As int(text, base) and float(text). Base 0 is told by a prefix such as 0x.
std::optional<Int> ParseInt(std::string_view text, int base);
std::optional<double> ParseFloat(std::string_view text);

// As int(number). Throws TemplateError if it is not finite or too large.
Int Truncate(double number);

std::string IntText(Int number);
std::string FloatText(double number);

}  // namespace waybill::jinja
