// The scalar rules of quantization. Both back ends call these or must equal them bit for bit.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "quant/scheme.h"

namespace waybill {

constexpr float Magnitude(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7fffffff);
}

// To nearest, ties to even. Requires |x| < 2^22.
constexpr int RoundToInt(float x) {
  return std::bit_cast<int>(x + 0x1.8p23f) - std::bit_cast<int>(0x1.8p23f);
}

// To nearest, ties to even, saturating at 448. A NaN stays one.
constexpr uint8_t ToE4m3(float x) {
  const uint32_t sign = std::bit_cast<uint32_t>(x) >> 31 << 7;
  const float magnitude = Magnitude(x);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  if (bits > 0x7f800000) return 0x7f;
  if (magnitude >= 448) return sign | 0x7e;
  if (magnitude < 0x1p-6f) return sign | RoundToInt(magnitude * 0x1p9f);
  return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

constexpr float FromE4m3(uint8_t code) {
  const uint32_t rest = code & 0x7f;
  if (rest == 0x7f) return std::bit_cast<float>(0x7fc00000);
  const float magnitude = rest < 8 ? static_cast<float>(rest) * 0x1p-9f
                                   : std::bit_cast<float>((rest + (120 << 3)) << 20);
  return code == rest ? magnitude : -magnitude;
}

// The least peak that a scale is made from, so that zeros quantize to zeros.
constexpr float kActivationFloor = 1e-4f;
constexpr float kWeightFloor = 0x1p-100f;

// code = round(value * multiplier), and value ~ code * scale.
struct Scaling {
  float multiplier, scale;
};

// For e4m3 or int8 codes of values whose largest magnitude is `peak`.
constexpr Scaling ScalingFor(Element element, float peak, float floor) {
  const float largest = element == Element::kE4m3 ? 448.0f : 127.0f;
  const float range = peak < floor ? floor : peak;
  return {largest / range, range * (1.0f / largest)};
}

// An int4 group is first put on a grid of integers, with its peak at -4096. Sums over that grid are
// exact, so they may be taken in any order.
namespace int4 {

constexpr float kGrid = 4096;

// The levels that the peak is tried at. Those beyond 8 clip it and resolve the rest more finely.
constexpr std::array<float, 4> PeakLevels() { return {7.5f, 8.25f, 9.0f, 9.75f}; }

// `peak` is the group's element of largest magnitude, with its sign: the first, on ties.
constexpr float GridMultiplier(float peak) { return -kGrid / peak; }

constexpr int Code(int on_grid, float peak_level) {
  const int code = RoundToInt(static_cast<float>(on_grid) * (peak_level / kGrid));
  return code < -8 ? -8 : (code > 7 ? 7 : code);
}

// The level with the greatest fit wins: the first, on ties.
constexpr float Fit(int grid_dot_codes, int codes_squared) {
  const auto dot = static_cast<float>(grid_dot_codes);
  return dot * dot / static_cast<float>(codes_squared);
}

// Unlike the least-squares scale, this one does not shrink the layer's output.
constexpr float Scale(uint32_t grid_squared, int grid_dot_codes, float peak) {
  return static_cast<float>(grid_squared) / static_cast<float>(grid_dot_codes) * (peak / -kGrid);
}

}  // namespace int4
}  // namespace waybill
