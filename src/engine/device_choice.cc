#include "engine/device_choice.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include "cpu/cpu.h"
#include "cuda/cuda_backend.h"

namespace waybill {

bool UsesGpu(DeviceChoice choice) {
  if (choice != DeviceChoice::kAuto) return choice == DeviceChoice::kCuda;
  const cuda::Availability gpu = cuda::Probe();
  if (gpu.gpu_present && !gpu.obstacle.empty()) {
    spdlog::warn("running on the CPU, because this machine's GPU cannot be used: {}", gpu.obstacle);
  }
  return gpu.gpu_present && gpu.obstacle.empty();
}

std::optional<std::string> SharingWarning(int local_ranks, int gpus) {
  if (gpus == 0 || local_ranks <= gpus) return std::nullopt;
  return fmt::format(
      "this node's {} ranks share {} GPU(s), and so their memory and their time; unless this is a "
      "trial, check CUDA_VISIBLE_DEVICES or lower --data-parallel-size",
      local_ranks, gpus);
}

std::unique_ptr<Device> MakeDevice(const EngineOptions& options, bool on_gpu, int rank) {
  const int local_ranks = options.parallel.local_ranks;
  if (on_gpu && rank % local_ranks == 0) {
    if (const auto warning = SharingWarning(local_ranks, cuda::Probe().gpus))
      spdlog::warn(*warning);
  }
  if (on_gpu) return cuda::MakeDevice({.graphs = options.graphs, .gpu = rank % local_ranks});
  return cpu::MakeDevice(
      {.threads = options.threads, .simd_target = options.simd_target, .sharers = local_ranks});
}

}  // namespace waybill
