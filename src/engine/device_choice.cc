#include "engine/device_choice.h"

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

std::unique_ptr<Device> MakeDevice(const EngineOptions& options, bool on_gpu, int rank) {
  const int local_ranks = options.parallel.local_ranks;
  if (on_gpu) return cuda::MakeDevice({.graphs = options.graphs, .gpu = rank % local_ranks});
  return cpu::MakeDevice(
      {.threads = options.threads, .simd_target = options.simd_target, .sharers = local_ranks});
}

}  // namespace waybill
