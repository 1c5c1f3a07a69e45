#include "replay/store.h"

#include "base/errors.h"
#include "replay/local_store.h"

namespace waybill {

std::unique_ptr<Store> OpenStore(const ReplayConfig& config, const RoutingShape& shape) {
  if (shape.moe_layers.empty()) {
    throw ConfigError(
        "--routing-replay-config enables routing replay, but the model is dense and has no routes "
        "to record; drop the flag, or serve a mixture-of-experts model");
  }
  return std::make_unique<LocalStore>(config, shape);
}

}  // namespace waybill
