#include "cpu/choices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"
#include "cpu/host_limits.h"

namespace waybill::cpu {

Kernels ChooseKernels(const Options& options) {
  const std::string& target = options.simd_target;
  const std::vector<Kernels> supported = SupportedKernels();
  if (supported.empty()) {
    throw ConfigError(
        "the CPU back end needs AVX2 with FMA, or NEON on 64-bit Arm, and this processor has "
        "neither; in a virtual machine or an emulator, enable them for the guest");
  }
  for (const Kernels& kernels : supported) {
    if (target.empty() || kernels.target == target) return kernels;
  }
  throw ConfigError(fmt::format("--simd-target is {:?}, which is not available here; use one of {}",
                                target, fmt::join(SimdTargets(), ", ")));
}

int ChooseThreads(const Options& options) {
  constexpr int kMaxThreads = 1024;
  if (options.threads < 0 || options.threads > kMaxThreads) {
    throw ConfigError(fmt::format("--threads is {}; use 1 to {}, or 0 for every usable core",
                                  options.threads, kMaxThreads));
  }
  return options.threads == 0 ? std::max(UsableCores() / options.sharers, 1) : options.threads;
}

}  // namespace waybill::cpu
