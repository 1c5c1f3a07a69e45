#pragma once

#include <memory>

#include "replay/store.h"

namespace waybill {

// Traces in p2pstore, under FastDeploy's keys. That package has no public protocol, so a sidecar
// runs its client. The bytes stay in the sidecar and end with it; the next call starts another.
// Throws ConfigError if the sidecar cannot start or cannot reach the metadata server.
std::unique_ptr<Store> OpenRdmaStore(const ReplayConfig& config, const RoutingShape& shape);

}  // namespace waybill
