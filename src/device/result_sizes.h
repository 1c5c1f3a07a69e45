#pragma once

#include <cstddef>

#include "device/blocks.h"
#include "device/step.h"

namespace waybill {

// The lengths of the lists in a step's StepResult.
struct ResultSizes {
  ResultSizes(const DecoderShape& shape, const Step& step);

  size_t draws;
  size_t tops = 0;
  size_t probes;
  size_t kept_sets = 0;  // In words.
  size_t routes;
};

}  // namespace waybill
