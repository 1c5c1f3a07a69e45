// How much of the machine this process may use. `root` holds proc/ and sys/. Control groups of both
// versions count, with all their ancestors.
#pragma once

#include <filesystem>

#include "device/device.h"

namespace waybill::cpu {

// The smaller of the affinity mask and the CPU quota, rounded down, and at least one.
int UsableCores(const std::filesystem::path& root = "/");

// File cache counts as free.
MemoryInfo UsableMemory(const std::filesystem::path& root = "/");

}  // namespace waybill::cpu
