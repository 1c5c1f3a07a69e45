// Quantization as plain scalar loops: the definition that each back end's kernels are tested
// against. Far too slow to serve with.
#pragma once

#include <span>
#include <vector>

#include "quant/scheme.h"

namespace waybill::reference {

// value ~ code * scale. Rows are padded to whole groups; bf16 codes have a scale of 1.
struct Quantized {
  int groups = 0;
  std::vector<float> codes;   // [row][groups * 128], each code as the number that it stands for.
  std::vector<float> scales;  // [row][groups]

  bool operator==(const Quantized&) const = default;
};

// The unnormalised Hadamard transform of each run of `size` values. Requires whole runs.
void Rotate(std::span<float> values, size_t size);

// Both take row-major values, `inputs` to a row.
Quantized QuantizeWeights(std::span<const float> weights, int inputs, const Scheme& scheme);
Quantized QuantizeRows(std::span<const float> rows, int inputs, const Scheme& scheme);

// One output of a linear layer, before its bias and rounding, summed in the CPU's order.
float Dot(const Quantized& weights, int output, const Quantized& rows, int row,
          const Scheme& scheme);

}  // namespace waybill::reference
