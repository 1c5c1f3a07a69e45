#pragma once

#include <memory>
#include <optional>
#include <string>

#include "device/device.h"
#include "engine/options.h"

namespace waybill {

// Warns if it has the choice, and passes over a GPU that cannot be used.
bool UsesGpu(DeviceChoice choice);

// What to tell the user if a node has more ranks than GPUs.
std::optional<std::string> SharingWarning(int local_ranks, int gpus);

// Throws ConfigError. A node's first rank logs that warning.
std::unique_ptr<Device> MakeDevice(const EngineOptions& options, bool on_gpu, int rank);

}  // namespace waybill
