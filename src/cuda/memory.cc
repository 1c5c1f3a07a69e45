#include "cuda/memory.h"

#include <cudaTypedefs.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/errors.h"
#include "cuda/check.h"

namespace waybill::cuda {
namespace {

constexpr size_t kMappingBytes = size_t{2} << 20;
constexpr double kGiB = 1 << 30;

// Looked up at run time, so that the binary starts where there is no driver.
template <class Function>
Function DriverFunction(const char* name) {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  if (function == nullptr) throw Error(fmt::format("the NVIDIA driver lacks {}; update it", name));
  return reinterpret_cast<Function>(function);
}

void CheckDriver(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  throw Error(fmt::format("cannot map GPU memory: driver error {}", static_cast<int>(status)));
}

[[noreturn]] void RefuseMemory(ArenaTag tag, size_t bytes) {
  constexpr std::array kRemedies = {
      "the weights; use a smaller --quantization, such as w4afp8",
      "the KV cache; lower --max-total-tokens or --gpu-memory-utilization",
      "scratch space; lower --max-num-batched-tokens"};
  throw ConfigError(fmt::format("the GPU has {:.2f} GiB free, too little for the {:.2f} GiB of {}",
                                static_cast<double>(QueryMemory().free) / kGiB,
                                static_cast<double>(bytes) / kGiB,
                                kRemedies[static_cast<size_t>(tag)]));
}

// Memory that has one backing for its whole life.
class FixedArena final : public Arena {
 public:
  FixedArena(void* memory, size_t bytes, cudaError_t (*close)(void*))
      : memory_(memory, close), size_(bytes) {}

  std::byte* data() const override { return static_cast<std::byte*>(memory_.get()); }
  size_t size() const override { return size_; }
  void Release(bool /*keep*/) override {}
  void Restore() override {}

 private:
  std::unique_ptr<void, cudaError_t (*)(void*)> memory_;
  size_t size_;
};

void* LockHostMemory(size_t bytes, const char* remedy) {
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, bytes, cudaHostAllocMapped) == cudaSuccess) return memory;
  cudaGetLastError();
  throw ConfigError(fmt::format("cannot lock {:.2f} GiB of host memory for the GPU; {}",
                                static_cast<double>(bytes) / kGiB, remedy));
}

class MappedArena final : public Arena {
 public:
  MappedArena(ArenaTag tag, size_t bytes)
      : tag_(tag), size_(bytes), reserved_(RoundUp(std::max<size_t>(bytes, 1), kMappingBytes)) {
    gpu_.Use();  // The driver's calls need this thread to have the context.
    CheckDriver(DriverFunction<PFN_cuMemAddressReserve_v10020>("cuMemAddressReserve")(
        &address_, reserved_, kMappingBytes, 0, 0));
  }

  ~MappedArena() override {
    Unmap();
    free_addresses_(address_, reserved_);
  }

  std::byte* data() const override { return std::bit_cast<std::byte*>(address_); }
  size_t size() const override { return size_; }

  // The host's copy stays locked for the next time, since locking takes longer than copying.
  void Release(bool keep) override {
    if (!mapped_) return;
    gpu_.Use();
    if (keep) {
      if (!parking_) parking_.reset(LockHostMemory(reserved_, "free some, or release less"));
      Check(cudaMemcpy(parking_.get(), data(), size_, cudaMemcpyDeviceToHost));
    }
    parked_ = keep;
    Unmap();
  }

  void Restore() override {
    if (mapped_) return;
    gpu_.Use();
    Map();
    Check(parked_ ? cudaMemcpy(data(), parking_.get(), size_, cudaMemcpyHostToDevice)
                  : cudaMemset(data(), 0, reserved_));
    Check(cudaStreamSynchronize(cudaStreamLegacy));
  }

 private:
  void Map() {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, {gpu_.index()}};
    CUmemGenericAllocationHandle memory = 0;
    CUresult status =
        DriverFunction<PFN_cuMemCreate_v10020>("cuMemCreate")(&memory, reserved_, &properties, 0);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) RefuseMemory(tag_, size_);
    CheckDriver(status);
    status = DriverFunction<PFN_cuMemMap_v10020>("cuMemMap")(address_, reserved_, 0, memory, 0);
    DriverFunction<PFN_cuMemRelease_v10020>("cuMemRelease")(memory);  // The mapping now holds it.
    CheckDriver(status);
    mapped_ = true;
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CheckDriver(DriverFunction<PFN_cuMemSetAccess_v10020>("cuMemSetAccess")(address_, reserved_,
                                                                            &access, 1));
  }

  void Unmap() noexcept {
    cudaSetDevice(gpu_.index());
    cudaDeviceSynchronize();  // Unlike cudaFree(), unmapping does not wait for kernels.
    if (std::exchange(mapped_, false)) unmap_(address_, reserved_);
  }

  PFN_cuMemUnmap_v10020 unmap_ = DriverFunction<PFN_cuMemUnmap_v10020>("cuMemUnmap");
  PFN_cuMemAddressFree_v10020 free_addresses_ =
      DriverFunction<PFN_cuMemAddressFree_v10020>("cuMemAddressFree");
  CurrentGpu gpu_;
  ArenaTag tag_;
  size_t size_;
  size_t reserved_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
  Owned<void*, cudaFreeHost> parking_;
  bool parked_ = false;
};

}  // namespace

CurrentGpu::CurrentGpu() { Check(cudaGetDevice(&index_)); }

void CurrentGpu::Use() const { Check(cudaSetDevice(index_)); }

std::unique_ptr<Arena> AllocateOnDevice(ArenaTag tag, size_t bytes) {
  auto arena = std::make_unique<MappedArena>(tag, bytes);
  arena->Restore();
  return arena;
}

std::unique_ptr<Arena> AllocatePinned(size_t bytes) {
  void* memory = LockHostMemory(bytes, "lower --max-num-batched-tokens");
  std::memset(memory, 0, bytes);
  return std::make_unique<FixedArena>(memory, bytes, cudaFreeHost);
}

std::unique_ptr<Arena> OpenShared(std::span<const std::byte> handle) {
  cudaIpcMemHandle_t opaque;
  if (handle.size() != sizeof(opaque)) {
    throw RequestError("handle", fmt::format("a CUDA IPC handle has {} bytes, but this has {}",
                                             sizeof(opaque), handle.size()));
  }
  std::memcpy(&opaque, handle.data(), sizeof(opaque));
  void* memory = nullptr;
  const cudaError_t status = cudaIpcOpenMemHandle(&memory, opaque, cudaIpcMemLazyEnablePeerAccess);
  if (status != cudaSuccess) {
    cudaGetLastError();
    throw RequestError(
        "handle", fmt::format("cannot open the CUDA IPC handle ({}); its tensor must be alive, in "
                              "another process on this machine, and not in expandable segments",
                              cudaGetErrorString(status)));
  }
  size_t bytes = 0;  // Stays 0 on a failure, and then no tensor fits.
  DriverFunction<PFN_cuMemGetAddressRange_v3020>("cuMemGetAddressRange")(
      nullptr, &bytes, std::bit_cast<CUdeviceptr>(memory));
  return std::make_unique<FixedArena>(memory, bytes, cudaIpcCloseMemHandle);
}

MemoryInfo QueryMemory() {
  MemoryInfo info;
  Check(cudaMemGetInfo(&info.free, &info.total));
  return info;
}

Stream MakeStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Event MakeEvent() {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event);
}

GraphReplay EndCapture(cudaStream_t stream) {
  cudaGraph_t recorded = nullptr;
  Check(cudaStreamEndCapture(stream, &recorded));
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  cudaGraphExec_t instance = nullptr;
  Check(cudaGraphInstantiate(&instance, recorded));
  GraphReplay replay(instance);
  Check(cudaGraphUpload(instance, stream));
  return replay;
}

}  // namespace waybill::cuda
