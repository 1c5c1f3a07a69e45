#include "cuda/memory.h"

#include <cudaTypedefs.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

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

class MappedArena final : public Arena {
 public:
  explicit MappedArena(size_t bytes)
      : size_(bytes), reserved_(RoundUp(std::max<size_t>(bytes, 1), kMappingBytes)) {}

  ~MappedArena() override {
    cudaDeviceSynchronize();  // Unlike cudaFree(), unmapping does not wait for kernels.
    if (mapped_) unmap_(address_, reserved_);
    if (address_ != 0) free_addresses_(address_, reserved_);
  }

  CUresult Map() {
    Check(cudaSetDevice(0));  // The driver's calls need this thread to have the context.
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemGenericAllocationHandle memory = 0;
    CUresult status = DriverFunction<PFN_cuMemAddressReserve_v10020>("cuMemAddressReserve")(
        &address_, reserved_, kMappingBytes, 0, 0);
    if (status != CUDA_SUCCESS) return status;
    status =
        DriverFunction<PFN_cuMemCreate_v10020>("cuMemCreate")(&memory, reserved_, &properties, 0);
    if (status != CUDA_SUCCESS) return status;
    status = DriverFunction<PFN_cuMemMap_v10020>("cuMemMap")(address_, reserved_, 0, memory, 0);
    DriverFunction<PFN_cuMemRelease_v10020>("cuMemRelease")(memory);  // The mapping now holds it.
    if (status != CUDA_SUCCESS) return status;
    mapped_ = true;
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return DriverFunction<PFN_cuMemSetAccess_v10020>("cuMemSetAccess")(address_, reserved_, &access,
                                                                       1);
  }

  void Zero() const {
    Check(cudaMemset(data(), 0, reserved_));
    Check(cudaDeviceSynchronize());
  }

  std::byte* data() const override { return std::bit_cast<std::byte*>(address_); }
  size_t size() const override { return size_; }

 private:
  PFN_cuMemUnmap_v10020 unmap_ = DriverFunction<PFN_cuMemUnmap_v10020>("cuMemUnmap");
  PFN_cuMemAddressFree_v10020 free_addresses_ =
      DriverFunction<PFN_cuMemAddressFree_v10020>("cuMemAddressFree");
  size_t size_;
  size_t reserved_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

class PinnedArena final : public Arena {
 public:
  explicit PinnedArena(size_t bytes) : size_(bytes) {
    void* memory = nullptr;
    if (cudaHostAlloc(&memory, bytes, cudaHostAllocMapped) != cudaSuccess) {
      throw ConfigError(fmt::format(
          "cannot lock {:.2f} GiB of host memory for the GPU; lower --max-num-batched-tokens",
          static_cast<double>(bytes) / kGiB));
    }
    memory_.reset(memory);
    std::memset(memory, 0, bytes);
  }

  std::byte* data() const override { return static_cast<std::byte*>(memory_.get()); }
  size_t size() const override { return size_; }

 private:
  Owned<void*, cudaFreeHost> memory_;
  size_t size_;
};

}  // namespace

std::unique_ptr<Arena> AllocateOnDevice(ArenaTag tag, size_t bytes) {
  auto arena = std::make_unique<MappedArena>(bytes);
  const CUresult status = arena->Map();
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    constexpr std::array kRemedies = {
        "the weights; use a smaller --quantization, such as w4afp8",
        "the KV cache; lower --max-total-tokens or --gpu-memory-utilization",
        "scratch space; lower --max-num-batched-tokens"};
    throw ConfigError(
        fmt::format("the GPU has {:.2f} GiB free, too little for the {:.2f} GiB of {}",
                    static_cast<double>(QueryMemory().free) / kGiB,
                    static_cast<double>(bytes) / kGiB, kRemedies[static_cast<size_t>(tag)]));
  }
  if (status != CUDA_SUCCESS) {
    throw Error(fmt::format("cannot map GPU memory: driver error {}", static_cast<int>(status)));
  }
  arena->Zero();
  return arena;
}

std::unique_ptr<Arena> AllocatePinned(size_t bytes) { return std::make_unique<PinnedArena>(bytes); }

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

}  // namespace waybill::cuda
