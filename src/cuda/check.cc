#include "cuda/check.h"

#include <fmt/format.h>

#include <filesystem>

#include "base/errors.h"

namespace waybill::cuda {

void Check(cudaError_t status, std::source_location place) {
  if (status == cudaSuccess) return;
  throw Error(fmt::format("CUDA failed at {}:{}: {}",
                          std::filesystem::path(place.file_name()).filename().string(),
                          place.line(), cudaGetErrorString(status)));
}

}  // namespace waybill::cuda
