#include <algorithm>

#include "base/arithmetic.h"
#include "cuda/launch.cuh"
#include "cuda/step/copy.h"

namespace waybill::cuda {
namespace {

constexpr int kThreads = 1024;
using Word = unsigned long long;  // Clang's __ldcv() takes no size_t.

// The grid strides over the chunks of all copies, as if they lay one after another.
__global__ __launch_bounds__(kThreads) void CopyKernel(const Copy* list, int count) {
  extern __shared__ Word words[];
  for (int i = threadIdx.x; i < count * sizeof(Copy) / sizeof(Word); i += kThreads) {
    words[i] = __ldcv(reinterpret_cast<const Word*>(list) + i);
  }
  __syncthreads();
  AwaitPrevious();
  const auto* copy = reinterpret_cast<const Copy*>(words);
  const Copy* const end = copy + count;
  for (size_t i = blockIdx.x * kThreads + threadIdx.x;; i += gridDim.x * kThreads) {
    for (; copy != end && i >= CeilDiv(copy->bytes, sizeof(uint4)); ++copy) {
      i -= CeilDiv(copy->bytes, sizeof(uint4));
    }
    if (copy == end) return;
    static_cast<uint4*>(copy->to)[i] = __ldcv(static_cast<const uint4*>(copy->from) + i);
  }
}

}  // namespace

void RunCopies(const Copy* copies, int count, int blocks, cudaStream_t stream) {
  constexpr int kMostAtOnce = 4096;  // That shared memory holds.
  for (int first = 0; first < count; first += kMostAtOnce) {
    const int some = std::min(count - first, kMostAtOnce);
    Launch(CopyKernel, {dim3(blocks), dim3(kThreads), some * sizeof(Copy)}, stream, copies + first,
           some);
  }
}

}  // namespace waybill::cuda
