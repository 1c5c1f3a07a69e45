// The one GEMM: a grouped one, of which a linear layer is the case of one matrix.
//
// Each output is one chain. In bf16 that is wgmma after wgmma over all inputs; otherwise, for each
// group in turn, wgmma steps from zero and one fp32 FMA with the group's scale. The batch
// decides only which SM runs a chain and in which column of how wide an instruction, and neither
// changes a bit.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/layout.h"
#include "device/weights.h"

namespace waybill::cuda {

// Which rows of the input belong to which matrix.
struct RowGroups {
  const int* counts = nullptr;  // [matrix], on the device.
  // From one matrix's first row to the next's; 0 if each follows the last, aligned.
  int stride = 0;
  // What the host knows, for choosing tiles. Both are positive.
  int most_each = 0;
  int expected_total = 0;
  const int* first_row = nullptr;  // Of the first matrix, on the device. Null for 0.
};

// Rows are numbered as in the input. A gated matrix writes SwiGLU's output, of half its width.
struct GemmOutput {
  Bf16* values = nullptr;
  const float* bias = nullptr;
  const float* row_weights = nullptr;  // Multiply each row before it is rounded.
  float* logits = nullptr;             // In place of all the above, in fp32. Not for int4.
  float logit_scale = 1;
  RowBuffer next;  // In place of `values`, where Multiply() says so. Optional.
};

// What the GEMM needs of the kernel just before it. The less, the more of the two overlaps.
enum class Needs : uint8_t { kRowsAndCounts, kRows };

struct Gemm {
  Matrix weights;
  RowBuffer input;
  RowGroups groups;
  GemmOutput output;
  Needs needs = Needs::kRows;
  // Keeps few loads in flight. Every access to L2 waits behind those, by up to 3 µs, and so would
  // the short kernels that run beside this one.
  bool yields = false;
  unsigned* tickets = nullptr;  // Zero, left zero, and not used by a kernel that may overlap.
};

// Returns whether it writes `output.next`, as a gated GEMM does whose tiles hold whole groups.
bool Multiply(const Gemm& gemm, int multiprocessors, cudaStream_t stream);

}  // namespace waybill::cuda
