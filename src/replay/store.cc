#include "replay/store.h"

#include "base/errors.h"
#include "replay/local_store.h"
#include "replay/rdma_store.h"
#include "replay/redis_store.h"

namespace waybill {

std::unique_ptr<Store> OpenStore(const ReplayConfig& config, const RoutingShape& shape) {
  if (shape.moe_layers.empty()) {
    throw ConfigError(
        "--routing-replay-config enables routing replay, but the model is dense and has no routes "
        "to record; drop the flag, or serve a mixture-of-experts model");
  }
  if (config.routing_store_type == StoreType::kRedis) return OpenRedisStore(config, shape);
  if (config.routing_store_type == StoreType::kRdma) return OpenRdmaStore(config, shape);
  return std::make_unique<LocalStore>(config, shape);
}

void ProbeStore(const ReplayConfig& config) {
  if (config.stores()) OpenStore(config, {.moe_layers = {0}});
}

}  // namespace waybill
