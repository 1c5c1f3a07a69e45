#include "text/jinja/numbers.h"

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>

#include "text/jinja/error.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

// Without the white space around it and the underscores between its digits.
std::optional<std::string> Normalize(std::string_view text) {
  std::string number = Lower(Strip(text));
  if (number.starts_with('_') || number.ends_with('_') || number.find("__") != std::string::npos) {
    return std::nullopt;
  }
  std::erase(number, '_');
  return number;
}

int PrefixBase(std::string_view digits) {
  if (digits.starts_with("0x")) return 16;
  if (digits.starts_with("0o")) return 8;
  return digits.starts_with("0b") ? 2 : 10;
}

}  // namespace

std::optional<Int> ParseInt(std::string_view text, int base) {
  const std::string number = Normalize(text).value_or("");
  std::string_view digits = number;
  if (digits.starts_with('-') || digits.starts_with('+')) digits.remove_prefix(1);
  if (base == 0) base = PrefixBase(digits);
  if (base != 10 && base == PrefixBase(digits)) digits.remove_prefix(2);
  if (digits.empty() || base < 2) return std::nullopt;
  const std::string_view alphabet =
      std::string_view("0123456789abcdefghijklmnopqrstuvwxyz").substr(0, base);
  Int value = 0;
  for (const char c : digits) {
    const size_t digit = alphabet.find(c);
    if (digit == std::string_view::npos || __builtin_mul_overflow(value, base, &value) ||
        __builtin_add_overflow(value, digit, &value)) {
      return std::nullopt;
    }
  }
  return number.starts_with('-') ? -value : value;
}

std::optional<double> ParseFloat(std::string_view text) {
  const std::string number = Normalize(text).value_or("");
  // strtod also takes hexadecimal and "nan(...)", which Python does not.
  if (number.empty() || number.find_first_of("x(") != std::string::npos) return std::nullopt;
  char* end = nullptr;
  const double value = std::strtod(number.c_str(), &end);
  if (end != number.data() + number.size()) return std::nullopt;
  return value;
}

Int Truncate(double number) {
  if (!(std::abs(number) < 0x1p127)) Fail("cannot make an integer of {}", number);
  return static_cast<Int>(number);
}

std::string IntText(Int number) { return fmt::format("{}", number); }

std::string FloatText(double number) {
  if (std::isnan(number)) return "nan";
  // The shortest digits that read back, with an exponent at just the sizes where Python uses one.
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace waybill::jinja
