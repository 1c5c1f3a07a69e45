// The kernels that quantize weights and put them in the layouts of layout.h.
#pragma once

#include <cuda_runtime_api.h>

#include "device/weights.h"

namespace waybill::cuda {

// Some rows of a tensor: in device memory, or random if there is no data.
struct PackSource {
  DType dtype = DType::kBf16;
  const void* data = nullptr;     // Starts at `first_row`.
  const float* scales = nullptr;  // If not null, both are as in QuantizedValues.
  RandomValues random;
  int first_row = 0;  // A multiple of 128, so that no scale spans two sources.
  int rows = 0;
  int columns = 0;
  int* not_finite = nullptr;  // Set to 1 on meeting such a value.
};

// Floats that PackMatrix() needs as `peaks`.
size_t PeakCount(const PackSource& source);

// `matrix` is one matrix of `shape`.
void PackMatrix(const PackSource& source, const MatrixShape& shape, int part, std::byte* matrix,
                float* peaks, cudaStream_t stream);

// Writes a source of one column to consecutive floats, of which `first` is that of row 0.
void PackVector(const PackSource& source, float* first, cudaStream_t stream);

}  // namespace waybill::cuda
