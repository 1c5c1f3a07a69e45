#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "device/device.h"

namespace waybill::cuda {

// Both are zeroed, and throw ConfigError if memory is short.
std::unique_ptr<Arena> AllocateOnDevice(ArenaTag tag, size_t bytes);
// Page-locked host memory, which kernels reach at the same addresses.
std::unique_ptr<Arena> AllocatePinned(size_t bytes);

MemoryInfo QueryMemory();

// Owns a handle of the CUDA runtime.
template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};

template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

Stream MakeStream();

}  // namespace waybill::cuda
