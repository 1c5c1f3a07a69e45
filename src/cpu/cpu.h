// The CPU back end's public header, beside rates.h.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/device.h"

namespace waybill::cpu {

// No option changes a bit of any result.
struct Options {
  int threads = 0;          // 0: as many as the affinity mask and the CPU quota allow.
  std::string simd_target;  // One of SimdTargets(); empty for the best.
  int sharers = 1;  // Devices on this host. Each counts on its share of the cores and the memory.
};

// Highway's names of the instruction sets that this build and this processor share, best first.
std::vector<std::string> SimdTargets();

// Throws ConfigError.
std::unique_ptr<Device> MakeDevice(const Options& options = {});

}  // namespace waybill::cpu
