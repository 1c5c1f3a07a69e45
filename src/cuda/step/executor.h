#pragma once

#include <memory>

#include "device/device.h"

namespace waybill::cuda {

size_t ScratchBytes(const DecoderShape& shape, const StepLimits& limits);

std::unique_ptr<Executor> MakeExecutor(const DecoderShape& shape, const StepLimits& limits,
                                       int multiprocessors, bool graphs);

}  // namespace waybill::cuda
