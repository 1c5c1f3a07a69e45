#include "base/arithmetic.h"
#include "cuda/launch.cuh"
#include "cuda/step/copy.h"

namespace waybill::cuda {
namespace {

constexpr int kThreads = 256;
using Word = unsigned long long;  // Clang's __ldcv() takes no size_t.

// The grid is copies by blocks for each.
__global__ __launch_bounds__(kThreads) void CopyKernel(const Copy* copies) {
  __shared__ Copy copy;
  if (threadIdx.x < sizeof(Copy) / sizeof(Word)) {
    reinterpret_cast<Word*>(&copy)[threadIdx.x] =
        __ldcv(reinterpret_cast<const Word*>(copies + blockIdx.x) + threadIdx.x);
  }
  __syncthreads();
  AwaitPrevious();
  const auto* from = static_cast<const uint4*>(copy.from);
  auto* to = static_cast<uint4*>(copy.to);
  const size_t chunks = CeilDiv(copy.bytes, sizeof(uint4));
  for (size_t i = blockIdx.y * kThreads + threadIdx.x; i < chunks; i += gridDim.y * kThreads) {
    to[i] = __ldcv(from + i);
  }
}

}  // namespace

void RunCopies(const Copy* copies, int count, int blocks_each, cudaStream_t stream) {
  Launch(CopyKernel, {dim3(count, blocks_each), dim3(kThreads)}, stream, copies);
}

}  // namespace waybill::cuda
