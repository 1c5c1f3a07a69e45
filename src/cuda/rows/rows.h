// The kernels that keep the residual and prepare GEMMs' inputs. Each takes the number of rows to
// size its grid for.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "cuda/layout.h"
#include "cuda/step/table.h"

namespace waybill::cuda {

// A block holds a whole row of the residual in its registers.
constexpr int kMaxHidden = 16384;

// Within each group, the residual is ordered so that a warp's 16-byte accesses are contiguous.
constexpr int ResidualIndex(int column) {
  const int k = column % kGroupSize;
  return column - k + k % 16 / 4 * 32 + k / 16 * 4 + k % 4;
}

// Where a MoE layer left each token's weighted expert outputs. Without places, a row of `values` is
// a token's whole sum, and top_k is 1.
struct ExpertOutputs {
  const Bf16* values = nullptr;
  const int* places = nullptr;  // [row][choice]: the row in `values`.
  ExpertId* routes = nullptr;   // Of the first row, in this layer.
  int route_stride = 0;
  int top_k = 0;
  int experts = 0;
  const Bf16* shared = nullptr;  // The shared experts' output, if there are any.
};

// Shared memory that Normalize() needs to sum a row's experts.
size_t CombineSharedBytes(int hidden, int top_k);

// A half-layer leaves its output for the next kernel that reads the residual to add, which saves a
// kernel and a pass over it. Routing adds it only in registers, so both kinds may be pending, in
// this order. All rows are PaddedWidth(hidden) apart.
struct Residual {
  float* values = nullptr;
  int hidden = 0;
  float norm_epsilon = 0;
  float scale = 1;                // Of what is added.
  const Bf16* pending = nullptr;  // A linear layer's output.
  ExpertOutputs pending_experts;
};

// RoPE, which is worked out once for all layers.
struct Turns {
  float* frequencies;
  int pairs;
  float magnitude;
  float2* values;  // [row][pair]: the cosine and the sine.
};

struct EmbedArguments {
  StepTable table;
  Matrix embedding;
  float scale;
  float* residual;
  Turns turns;
  std::span<int> expert_counts;  // To be cleared.
  int spatial_pairs;
};

void Embed(const EmbedArguments& arguments, int rows, cudaStream_t stream);

struct NormalizeArguments {
  StepTable table;
  Residual residual;
  float* settled;     // Where the residual goes with what was pending added. Optional.
  const float* norm;  // Optional, with `out`.
  RowBuffer out;
  bool for_draws;  // Row i of `out` is then the row of draw i.
};

void Normalize(const NormalizeArguments& arguments, int rows, cudaStream_t stream);

struct QuantizeHiddenArguments {
  StepTable table;
  const Bf16* values;  // SwiGLU's outputs, whose rows are out.groups * 128 apart.
  RowBuffer out;
  const int* places = nullptr;  // For experts: as in ExpertOutputs, and below 0 for no row.
  int top_k = 0;
};

void QuantizeHidden(const QuantizeHiddenArguments& arguments, int rows, cudaStream_t stream);

}  // namespace waybill::cuda
