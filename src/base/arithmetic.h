#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <type_traits>

namespace waybill {

// Both require x >= 0 and step > 0.
template <std::integral T>
constexpr T CeilDiv(T x, std::type_identity_t<T> step) {
  return (x + step - 1) / step;
}

template <std::integral T>
constexpr T RoundUp(T x, std::type_identity_t<T> step) {
  return CeilDiv(x, step) * step;
}

// A product of counts that is widened before it can overflow 32 bits.
template <std::integral... T>
constexpr size_t Product(T... factors) {
  return (size_t{1} * ... * static_cast<size_t>(factors));
}

// For sizes that a file or a client chose. Empty on overflow.
inline std::optional<size_t> CheckedProduct(size_t a, size_t b) {
  size_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) return std::nullopt;
  return product;
}

}  // namespace waybill
