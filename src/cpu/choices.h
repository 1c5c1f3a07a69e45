// What the options come to on this host. Both throw ConfigError.
#pragma once

#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace waybill::cpu {

Kernels ChooseKernels(const Options& options);
int ChooseThreads(const Options& options);

}  // namespace waybill::cpu
