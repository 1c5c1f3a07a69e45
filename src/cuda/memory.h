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

// As Device::OpenShared().
std::unique_ptr<Arena> OpenShared(std::span<const std::byte> handle);

MemoryInfo QueryMemory();

// Remembers the GPU of the thread that made it, since each thread chooses its own.
class CurrentGpu {
 public:
  CurrentGpu();
  explicit CurrentGpu(int index) : index_(index) { Use(); }

  void Use() const;
  int index() const { return index_; }

 private:
  int index_ = 0;
};

// Owns a handle of the CUDA runtime.
template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};

template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

Stream MakeStream();

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

Event MakeEvent();

using GraphReplay = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// What the stream has recorded since its capture began, ready to be launched.
GraphReplay EndCapture(cudaStream_t stream);

}  // namespace waybill::cuda
