#include <algorithm>

#include "base/hash.h"
#include "cuda/check.h"
#include "cuda/warp.cuh"
#include "cuda/weights/checksum.h"

namespace waybill::cuda {
namespace {

__global__ void ChecksumKernel(const uint64_t* words, size_t count, unsigned long long* sum) {
  unsigned long long own = 0;
#pragma unroll 4
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    own += DeriveKey(words[i], i);
  }
  for (int mask = 1; mask < kWarp; mask *= 2) own += __shfl_xor_sync(kAllLanes, own, mask);
  if (Lane() == 0) atomicAdd(sum, own);
}

}  // namespace

void AddChecksum(std::span<const std::byte> bytes, unsigned long long* sum, cudaStream_t stream) {
  constexpr size_t kThreads = 256;
  const size_t words = bytes.size() / sizeof(uint64_t);
  ChecksumKernel<<<std::min<size_t>(words / kThreads + 1, 1024), kThreads, 0, stream>>>(
      reinterpret_cast<const uint64_t*>(bytes.data()), words, sum);
  Check(cudaGetLastError());
}

}  // namespace waybill::cuda
