#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "replay/config.h"
#include "replay/rollout.h"

namespace waybill {

// A place where trainers find traces. Calls may block, may come from several threads at once, and
// throw Error when any part of them fails; repeating one is safe.
class Store {
 public:
  virtual ~Store() = default;

  // How many traces it pays to put at once.
  virtual size_t max_batch() const { return 1; }

  // Makes each trace and its metadata record visible under StoreKey(), in place of what was there.
  // A reader that finds the record never finds a part of a trace.
  virtual void Put(std::span<const Rollout> rollouts) = 0;

  // Removes what Put() left under exactly these keys, if anything.
  virtual void Erase(std::span<const std::string> keys) = 0;
};

// The store that `config` names, with everything in it left as it is. Throws ConfigError if the
// model has no MoE layer or the store cannot be written.
std::unique_ptr<Store> OpenStore(const ReplayConfig& config, const RoutingShape& shape);

// Throws what OpenStore() would for any model, so that a mistake need not wait for the weights.
void ProbeStore(const ReplayConfig& config);

}  // namespace waybill
