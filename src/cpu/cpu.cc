#include "cpu/cpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/errors.h"
#include "cpu/choices.h"
#include "cpu/executor.h"
#include "cpu/host_limits.h"
#include "quant/combine_tree.h"

namespace waybill::cpu {
namespace {

constexpr size_t kPieceBytes = 1 << 20;

void CheckAtMost(std::string_view what, int value, int most) {
  if (value <= most) return;
  throw ConfigError(
      fmt::format("the model's {} is {}, but the CPU back end runs at most {}; use another model",
                  what, value, most));
}

class CpuDevice final : public Device {
 public:
  CpuDevice(const Kernels& kernels, int threads, int sharers)
      : kernels_(kernels), pool_(threads), sharers_(sharers) {}

  std::string name() const override {
    return fmt::format("CPU ({}, {} thread{})", kernels_.target, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  MemoryInfo memory() const override {
    const MemoryInfo host = UsableMemory();
    return {.total = host.total / sharers_, .free = host.free / sharers_};
  }

  void CheckSupport(const DecoderShape& shape) const override {
    CheckAtMost("head_dim", shape.head_dim, kMaxHeadDim);
    if (shape.vision) CheckAtMost("vision head size", shape.vision.head_dim(), kMaxHeadDim);
    CheckAtMost("number of experts", shape.experts, kMaxExperts);
    CheckAtMost("number of experts for each token", shape.top_k, kMaxTopK);
  }

  size_t PackedBytes(const MatrixShape& shape) const override {
    return PackedMatrix({.shape = shape}).bytes();
  }

  size_t PageBytes(const DecoderShape& shape) const override {
    return PageLayout(shape).page_bytes();
  }

  size_t ScratchBytes(const DecoderShape& shape, const StepLimits& limits) const override {
    return CpuExecutor::ScratchBytes(shape, limits, pool_.threads());
  }

  std::unique_ptr<Arena> Allocate(ArenaTag tag, size_t bytes) override {
    return std::make_unique<MappedArena>(tag, bytes);
  }

  std::unique_ptr<Executor> MakeExecutor(const DecoderShape& shape,
                                         const StepLimits& limits) override {
    return std::make_unique<CpuExecutor>(shape, limits, kernels_, pool_);
  }

  bool Put(const Matrix& matrix, int index, int part, const Values& values) override {
    const PackedMatrix packed(matrix);
    const int outputs = matrix.shape.part_outputs[part];
    const int per_task = packed.shape.scheme.weight_span == Span::kBlock ? kGroupSize : kStripWidth;
    std::atomic<bool> finite = true;
    pool_.For(CeilDiv(outputs, per_task), [&](int task, int /*thread*/) {
      const int first = task * per_task;
      const int count = std::min(per_task, outputs - first);
      if (!kernels_.pack({packed, values, index, part, first, count})) finite = false;
    });
    return finite;
  }

  bool Put(const Vector& vector, int first, int count, const Values& values) override {
    const auto* host = std::get_if<HostValues>(&values);
    float* out = vector.data + first;
    for (int i = 0; i < count; ++i) {
      out[i] = host != nullptr ? LoadAsFloat(host->dtype, host->data, i)
                               : std::get<RandomValues>(values).At(i);
    }
    return std::all_of(out, out + count, IsFinite);
  }

  reference::Quantized Unpack(const Matrix& matrix, int index, int part) override {
    return cpu::Unpack(PackedMatrix(matrix), index, part);
  }

  void Copy(std::span<const std::byte> from, std::byte* to) override {
    ForEachPiece(from.size(), [&](size_t first, size_t end) {
      std::memcpy(to + first, &from[first], end - first);
    });
  }

  uint64_t Checksum(std::span<const std::byte> bytes) override {
    std::atomic<uint64_t> total = 0;
    ForEachPiece(bytes.size(), [&](size_t first, size_t end) {
      uint64_t sum = 0;
      for (uint64_t word = 0; first < end; first += sizeof word) {
        std::memcpy(&word, &bytes[first], sizeof word);
        sum += DeriveKey(word, first / sizeof word);
      }
      total += sum;
    });
    return total;
  }

  std::unique_ptr<Arena> OpenShared(std::span<const std::byte> /*handle*/) override {
    throw RequestError("handle",
                       "this server runs on the CPU, so it cannot open a CUDA IPC handle; send "
                       "the tensors from host memory");
  }

 private:
  void ForEachPiece(size_t bytes, const auto& body) {
    pool_.For(static_cast<int>(CeilDiv(bytes, kPieceBytes)), [&](int piece, int /*thread*/) {
      body(piece * kPieceBytes, std::min(bytes, (piece + 1) * kPieceBytes));
    });
  }

  Kernels kernels_;
  ThreadPool pool_;
  int sharers_;
};

}  // namespace

std::vector<std::string> SimdTargets() {
  const std::vector<Kernels> supported = SupportedKernels();
  std::vector<std::string> names;
  names.reserve(supported.size());
  for (const Kernels& kernels : supported) names.emplace_back(kernels.target);
  return names;
}

std::unique_ptr<Device> MakeDevice(const Options& options) {
  return std::make_unique<CpuDevice>(ChooseKernels(options), ChooseThreads(options),
                                     options.sharers);
}

}  // namespace waybill::cpu
