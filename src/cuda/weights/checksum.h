#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace waybill::cuda {

// Adds Device::Checksum() of the bytes to `sum`.
void AddChecksum(std::span<const std::byte> bytes, unsigned long long* sum, cudaStream_t stream);

}  // namespace waybill::cuda
