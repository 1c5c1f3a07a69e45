// Stands for the whole back end in a build that had no CUDA toolkit.
#include <filesystem>

#include "base/errors.h"
#include "cuda/cuda_backend.h"

namespace waybill::cuda {

Availability Probe() {
  std::error_code unreadable;
  return {std::filesystem::exists("/dev/nvidiactl", unreadable),
          "this build has no CUDA back end; build again where the CUDA 13 toolkit is installed"};
}

std::unique_ptr<Device> MakeDevice(const Options& /*options*/) {
  throw ConfigError(Probe().obstacle);
}

std::unique_ptr<Sizing> MakeSizing() { return nullptr; }

}  // namespace waybill::cuda
