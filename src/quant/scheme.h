// What a value of --quantization means. docs/quantization.md has the arithmetic.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/arithmetic.h"

namespace waybill {

// Consecutive inputs that share one weight scale. Rows are padded with zeros to whole groups.
constexpr int kGroupSize = 128;

constexpr int GroupsOf(int inputs) { return CeilDiv(inputs, kGroupSize); }

enum class Element : uint8_t { kBf16, kE4m3, kInt8, kInt4 };

// What shares a scale when a value is quantized. A block is 128 rows of one group, for weights
// only.
enum class Span : uint8_t { kGroup, kRow, kBlock };

// Packed weights hold one scale a group whatever their span, which matters only to the packer.
struct Scheme {
  Element weight = Element::kBf16;
  Span weight_span = Span::kGroup;
  Element activation = Element::kBf16;  // bf16 rows have no scale.
  Span activation_span = Span::kGroup;
  // The inputs of one Hadamard transform: none, a group, or 256 or 512, which must divide the row.
  int rotation = 0;

  bool operator==(const Scheme&) const = default;
};

// The router and the embedding are never quantized, and the head only by a flag of its own.
struct Quantization {
  std::string name = "bf16";
  Scheme experts;
  Scheme dense;  // Attention's projections, dense FFNs and shared experts.
  // FastDeploy's checkpoints rotate the routed experts' down projections alone.
  int down_rotation = 0;

  Scheme experts_down() const {
    Scheme scheme = experts;
    if (down_rotation > 0) scheme.rotation = down_rotation;
    return scheme;
  }
};

// `value` is that of --quantization: empty, a name, or FastDeploy's JSON with `mix_quant`.
// `group_size` is that of --quant-group-size: -1, 128, or 0 for the scheme's own. It sets the span
// of the routed experts' activations. Throws ConfigError.
Quantization ParseQuantization(std::string_view value, int group_size = 0);

}  // namespace waybill
