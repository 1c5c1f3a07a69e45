// The float formats of checkpoints. All is constexpr, which lets CUDA kernels call it too.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace waybill {

struct Bf16 {
  uint16_t bits;

  bool operator==(const Bf16&) const = default;
};

constexpr float ToFloat(Bf16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

// To nearest, ties to even; subnormals are kept and a NaN stays one.
constexpr Bf16 ToBf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  if ((bits & 0x7fffffff) > 0x7f800000) return {0x7fff};
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

constexpr float RoundToBf16(float x) { return ToFloat(ToBf16(x)); }

constexpr float HalfToFloat(uint16_t half) {
  const uint32_t sign = uint32_t{half} >> 15 << 31;
  const uint32_t rest = (uint32_t{half} & 0x7fff) << 13;
  if (rest >= 0x0f800000) return std::bit_cast<float>(sign | 0x7f800000 | rest);
  const float magnitude = std::bit_cast<float>(rest) * 0x1p112f;  // Moves the exponent's bias.
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

constexpr bool IsFinite(float x) { return (std::bit_cast<uint32_t>(x) & 0x7f800000) != 0x7f800000; }

enum class DType : uint8_t { kF32, kF16, kBf16 };

constexpr size_t SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

// Requires that `data` is aligned to its element.
constexpr float LoadAsFloat(DType type, const void* data, size_t index) {
  if (type == DType::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return type == DType::kBf16 ? ToFloat({bits}) : HalfToFloat(bits);
}

}  // namespace waybill
