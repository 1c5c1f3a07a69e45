#pragma once

#include <cstddef>

#include "device/blocks.h"
#include "device/device.h"
#include "engine/options.h"

namespace waybill {

// Throws ConfigError for a value that makes no sense with any model.
void CheckOptions(const EngineOptions& options);

// The most rows of a step.
int StepRows(const EngineOptions& options, bool on_gpu);

struct ModelNeeds {
  DecoderShape shape;
  int context = 0;  // The most positions that the model was made for.
  size_t weight_bytes = 0;
};

// Before the context is cut to what fits. Throws ConfigError.
StepLimits ChooseLimits(const EngineOptions& options, const ModelNeeds& model, bool on_gpu);

struct MemoryPlan {
  StepLimits limits;
  int pages = 0;
};

// Settles what the options leave open, before anything is allocated. The pool holds at least one
// whole context. Throws ConfigError, with what to change, if the device's memory is too small.
MemoryPlan PlanMemory(const EngineOptions& options, const ModelNeeds& model, const Device& device,
                      bool on_gpu);

}  // namespace waybill
