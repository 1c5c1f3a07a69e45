// The most that this host's memory and cores give, for the benchmarks' floors.
#pragma once

#include "cpu/cpu.h"

namespace waybill::cpu {

// Each is for a second. A multiply-add is two operations.
struct Rates {
  double read_bytes = 0;
  double float_operations = 0;  // In fp32, which all schemes without int8 activations compute in.
  double int8_operations = 0;   // int8 weights with int8 activations.
  double int4_operations = 0;   // int4 weights with int8 activations.
};

// Runs bare loops, with the threads and the instruction set that a device would have. It takes
// under a second, and 512 MiB. Throws ConfigError.
Rates MeasureRates(const Options& options);

}  // namespace waybill::cpu
