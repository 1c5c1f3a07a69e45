#pragma once

#include <memory>

#include "device/device.h"
#include "engine/options.h"

namespace waybill {

// Warns if it has the choice, and passes over a GPU that cannot be used.
bool UsesGpu(DeviceChoice choice);

// Throws ConfigError.
std::unique_ptr<Device> MakeDevice(const EngineOptions& options, bool on_gpu, int rank);

}  // namespace waybill
