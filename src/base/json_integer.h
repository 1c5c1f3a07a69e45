#pragma once

#include <fmt/format.h>

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/errors.h"

namespace waybill {

// Whoever catches it adds the file and the place.
class JsonIntegerError : public FileError {
 public:
  using FileError::FileError;
};

// False beyond 2^53, where a float no longer tells which integer was written.
inline bool IsWhole(double number) {
  return std::abs(number) <= 0x1p53 && std::trunc(number) == number;
}

// For a file's integers: the library's own get<T>() casts any number or boolean, whether it fits
// or not. A whole number may be written as a float. Throws JsonIntegerError.
template <std::integral T>
T IntegerOf(const nlohmann::json& value) {
  if (value.is_number_unsigned()) {
    if (std::in_range<T>(value.get<uint64_t>())) return value.get<T>();
  } else if (value.is_number()) {
    const auto number = value.get<double>();
    if (IsWhole(number) && std::in_range<T>(static_cast<int64_t>(number))) {
      return static_cast<T>(number);
    }
  }
  throw JsonIntegerError(fmt::format("{} is not a whole number from {} to {}",
                                     value.is_number() ? value.dump() : value.type_name(),
                                     std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

}  // namespace waybill
