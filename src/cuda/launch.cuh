// Every kernel of a step may start while the one before it still runs (programmatic dependent
// launch). Until it calls AwaitPrevious() it may read weights and the step's table. It may also
// read what was written two or more kernels ago, unless its predecessor calls LetSuccessorStart().
#pragma once

#include <cuda_runtime.h>

#include <array>

#include "cuda/check.h"

namespace waybill::cuda {

// Call before reading the previous kernel's output or writing anything, or else Leave().
__device__ inline void AwaitPrevious() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

// For a block without work. The next kernel takes this one's end to mean that all before it have
// ended. One block's wait shows that, and the others give their place to blocks that have work.
__device__ inline void Leave() {
  if (blockIdx.x == 0 && blockIdx.y == 0) AwaitPrevious();
}

// A short kernel cannot hide its successor's launch and first loads, unless they begin this early.
__device__ inline void LetSuccessorStart() { cudaTriggerProgrammaticLaunchCompletion(); }

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // Blocks along x.
  bool overlaps = true;  // Whether it may start before the previous one ends.
};

// The most shared memory that a block may have, static and dynamic together.
constexpr size_t kMaxSharedBytes = size_t{227} * 1024;

// Lets a kernel take all the shared memory it asks for. Every kernel gets the same split between
// shared memory and L1, since an SM must drain to change it, and then nothing overlaps.
inline void Prepare(const void* kernel) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel));
  if (attributes.preferredShmemCarveout == cudaSharedmemCarveoutMaxShared) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(kMaxSharedBytes - attributes.sharedSizeBytes)));
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared));
}

template <class... Parameters, class... Arguments>
void Launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream,
            const Arguments&... arguments) {
  Prepare(reinterpret_cast<const void*>(kernel));
  std::array<cudaLaunchAttribute, 2> attributes = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = shape.overlaps ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  const cudaLaunchConfig_t config = {shape.grid, shape.block,       shape.shared_bytes,
                                     stream,     attributes.data(), shape.cluster > 1 ? 2u : 1u};
  Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace waybill::cuda
