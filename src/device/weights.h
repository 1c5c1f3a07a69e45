// Weights are plain views of an arena. Their bytes are in the back end's own layout.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "base/dtype.h"
#include "base/hash.h"
#include "quant/scheme.h"

namespace waybill {

// Every weight starts at a multiple of this in its arena.
constexpr size_t kWeightAlignment = 1024;

enum class MatrixRole : uint8_t {
  kLinear,  // The outputs are those of the parts, one after another.
  kGated,   // Two equal parts, gate and up, whose outputs meet in SwiGLU.
  kRouter,  // One part, kept in fp32 whatever the scheme.
};

// `count` matrices of one shape: a layer's experts, or one for a plain linear layer. Each is made
// of up to three of the checkpoint's tensors (q, k and v; gate and up), which are quantized apart.
struct MatrixShape {
  MatrixRole role = MatrixRole::kLinear;
  int count = 1;
  std::array<int, 3> part_outputs = {};
  int inputs = 0;
  Scheme scheme;

  constexpr int outputs() const { return part_outputs[0] + part_outputs[1] + part_outputs[2]; }
};

struct Matrix {
  MatrixShape shape;
  std::byte* data = nullptr;

  explicit operator bool() const { return data != nullptr; }
};

// A norm's weights or a bias: `size` floats in the checkpoint's order, on every back end. The bias
// of a matrix holds its parts' biases one after another.
struct Vector {
  int size = 0;
  float* data = nullptr;

  explicit operator bool() const { return data != nullptr; }
};

// Row-major values in host memory, aligned to their element.
struct HostValues {
  DType dtype = DType::kBf16;
  const void* data = nullptr;
};

// Likewise in memory from Device::OpenShared().
struct DeviceValues {
  DType dtype = DType::kBf16;
  const void* data = nullptr;
};

// Values that the device makes for itself, the same on every back end.
struct RandomValues {
  uint64_t key = 0;
  float mean = 0;
  float deviation = 0;

  // The sum of a word's four bytes is close enough to normal.
  constexpr float At(size_t index) const {
    const uint32_t word = RandomWord(key + (index >> 32), static_cast<uint32_t>(index));
    const uint32_t pairs = (word & 0x00ff00ff) + (word >> 8 & 0x00ff00ff);
    const int centred = static_cast<int>((pairs & 0xffff) + (pairs >> 16)) - 510;
    return mean + static_cast<float>(centred) * (deviation * (1 / 147.8f));
  }
};

// A matrix that is quantized already, in host memory, to be stored as it is. Rows are padded to
// whole groups. A code is the byte of an e4m3, or an int8 (within -8 to 7 for int4).
struct QuantizedValues {
  const uint8_t* codes = nullptr;  // [output][padded input]
  const float* scales = nullptr;   // [output][group]
};

using Values = std::variant<HostValues, RandomValues, DeviceValues, QuantizedValues>;

}  // namespace waybill
