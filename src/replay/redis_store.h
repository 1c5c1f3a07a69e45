#pragma once

#include <memory>

#include "replay/store.h"

namespace waybill {

// Each trace as the hash waybill:<key>, whose `meta` is the record and whose `trace` is a .npy
// file. A batch is one transaction, and a lost connection is made anew by the next call. Throws
// ConfigError if the server cannot be reached, or refuses the password.
std::unique_ptr<Store> OpenRedisStore(const ReplayConfig& config, const RoutingShape& shape);

}  // namespace waybill
