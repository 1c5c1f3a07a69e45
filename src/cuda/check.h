#pragma once

#include <cuda_runtime_api.h>

#include <source_location>

namespace waybill::cuda {

// Throws Error, naming the call's place, unless it succeeded.
void Check(cudaError_t status, std::source_location place = std::source_location::current());

}  // namespace waybill::cuda
