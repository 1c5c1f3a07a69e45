#include "cuda/cuda_backend.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"
#include "cuda/check.h"
#include "cuda/memory.h"
#include "cuda/sampling/sample.h"
#include "cuda/step/executor.h"
#include "cuda/step/launcher.h"
#include "cuda/weights/packer.h"

namespace waybill::cuda {
namespace {

constexpr int kMaxWidth = 1 << 17;
constexpr size_t kMaxCombineBytes = size_t{224} * 1024;

void CheckAtMost(const char* what, size_t value, size_t limit) {
  if (value <= limit) return;
  throw ConfigError(fmt::format(
      "the model's {} is {}, but the GPU takes at most {}; use --device cpu", what, value, limit));
}

int CountGpus() {
  int count = 0;
  Check(cudaGetDeviceCount(&count));
  return count;
}

// `Base` is Sizing or Device.
template <class Base>
class HopperSizing : public Base {
 public:
  void CheckSupport(const DecoderShape& shape) const override {
    if (shape.head_dim % 2 != 0) {
      throw ConfigError(fmt::format(
          "the model's head_dim is {}, but the GPU takes only even ones; use --device cpu",
          shape.head_dim));
    }
    CheckAtMost("head_dim", shape.head_dim, kMaxHeadDim);
    if (shape.vision) CheckAtMost("vision head size", shape.vision.head_dim(), kMaxHeadDim);
    CheckAtMost("hidden_size", shape.hidden, kMaxHidden);
    CheckAtMost("vocab_size", shape.vocabulary, MaxSampledVocabulary());
    CheckAtMost("widest layer",
                std::max({shape.dense_width, shape.expert_width, shape.image_expert_width,
                          shape.heads * shape.head_dim}),
                kMaxWidth);
    CheckAtMost("expert output for a token, in bytes,",
                CombineSharedBytes(shape.hidden, shape.top_k), kMaxCombineBytes);
  }

  size_t PackedBytes(const MatrixShape& shape) const override { return cuda::PackedBytes(shape); }
  size_t PageBytes(const DecoderShape& shape) const override { return cuda::PageBytes(shape); }
  size_t ScratchBytes(const DecoderShape& shape, const StepLimits& limits) const override {
    return cuda::ScratchBytes(shape, limits);
  }
};

class HopperDevice final : public HopperSizing<Device> {
 public:
  explicit HopperDevice(const Options& options)
      : options_(options), gpu_(options.gpu % CountGpus()) {
    Check(cudaGetDeviceProperties(&properties_, gpu_.index()));
  }

  std::string name() const override { return properties_.name; }
  MemoryInfo memory() const override {
    gpu_.Use();
    return QueryMemory();
  }

  std::unique_ptr<Arena> Allocate(ArenaTag tag, size_t bytes) override {
    gpu_.Use();
    return AllocateOnDevice(tag, bytes);
  }
  std::unique_ptr<Arena> OpenShared(std::span<const std::byte> handle) override {
    gpu_.Use();
    return cuda::OpenShared(handle);
  }
  std::unique_ptr<Executor> MakeExecutor(const DecoderShape& shape,
                                         const StepLimits& limits) override {
    gpu_.Use();
    return cuda::MakeExecutor(shape, limits, properties_.multiProcessorCount, options_.graphs);
  }
  std::string MakeLinkAddress() override { return MakeNcclAddress(); }

  bool Put(const Matrix& matrix, int index, int part, const Values& values) override {
    return packer().Put(matrix, index, part, values);
  }
  bool Put(const Vector& vector, int first, int count, const Values& values) override {
    return packer().Put(vector, first, count, values);
  }
  void Copy(std::span<const std::byte> from, std::byte* to) override { packer().Copy(from, to); }
  uint64_t Checksum(std::span<const std::byte> bytes) override { return packer().Checksum(bytes); }
  reference::Quantized Unpack(const Matrix& matrix, int index, int part) override {
    gpu_.Use();
    return cuda::Unpack(matrix, index, part);
  }

 private:
  Packer& packer() {
    gpu_.Use();
    return packer_;
  }

  Options options_;
  CurrentGpu gpu_;
  cudaDeviceProp properties_ = {};
  Packer packer_;
};

}  // namespace

std::string ObstacleOnCard(std::string_view name, int major, int minor) {
  if (major == 9 && minor == 0) return "";
  return fmt::format(
      "the GPU is {} (compute capability {}.{}), but waybill's kernels need Hopper (9.0: H100, "
      "H200, H800 or H20); choose one with CUDA_VISIBLE_DEVICES, or use --device cpu",
      name, major, minor);
}

Availability Probe() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  int driver_version = 0;  // Stays 0 where there is no driver.
  cudaDriverGetVersion(&driver_version);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary || driver_version == 0) {
    return {false, "no NVIDIA GPU was found; use --device cpu"};
  }
  if (status != cudaSuccess) {
    return {
        true,
        fmt::format(
            "CUDA cannot start ({}); it needs NVIDIA's driver 580 or later, or use --device cpu",
            cudaGetErrorString(status))};
  }
  cudaDeviceProp properties;
  Check(cudaGetDeviceProperties(&properties, 0));
  return {true, ObstacleOnCard(properties.name, properties.major, properties.minor), count};
}

std::unique_ptr<Device> MakeDevice(const Options& options) {
  const Availability availability = Probe();
  if (!availability.obstacle.empty()) throw ConfigError(availability.obstacle);
  return std::make_unique<HopperDevice>(options);
}

std::unique_ptr<Sizing> MakeSizing() { return std::make_unique<HopperSizing<Sizing>>(); }

}  // namespace waybill::cuda
