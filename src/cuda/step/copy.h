// Copies whose sizes are read when they run, so that one graph serves steps of every size.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace waybill::cuda {

// Both ends are aligned to 16 bytes, and have room for `bytes` rounded up to that.
struct Copy {
  const void* from;
  void* to;
  size_t bytes;
};

// `copies` is in pinned memory, as either end of each may be.
void RunCopies(const Copy* copies, int count, int blocks, cudaStream_t stream);

}  // namespace waybill::cuda
