// The scale of one head of one position's K or V in an FP8 cache.
#pragma once

#include <bit>
#include <cstdint>

namespace waybill {

// A power of two that puts the largest magnitude between 128 and 256. That costs e4m3 no precision,
// and every code times its scale is exactly a bf16. NaN if the peak is not finite. Magnitudes above
// 57,344 saturate.
constexpr float CacheScale(float peak) {
  const auto exponent = static_cast<int>(std::bit_cast<uint32_t>(peak) >> 23);
  if (exponent >= 255) return std::bit_cast<float>(0x7fc00000);
  const int own = exponent - 7;
  return std::bit_cast<float>((own < 27 ? 27 : (own > 134 ? 134 : own)) << 23);
}

}  // namespace waybill
