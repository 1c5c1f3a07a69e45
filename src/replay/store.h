#pragma once

#include <memory>
#include <string>

#include "replay/config.h"
#include "replay/rollout.h"

namespace waybill {

// A place where trainers find traces. Calls may block, may come from several threads at once, and
// throw Error when they fail; repeating one is safe.
class Store {
 public:
  virtual ~Store() = default;

  // Makes the trace and its metadata record visible under `key`, in place of what was there.
  // No reader ever sees a part of a trace.
  virtual void Put(const std::string& key, const Rollout& rollout) = 0;

  // Removes what Put() left under exactly `key`, if anything.
  virtual void Erase(const std::string& key) = 0;
};

// The store that `config` names, with everything in it left as it is. Throws ConfigError if the
// model has no MoE layer or the store cannot be written, so call it before loading weights.
std::unique_ptr<Store> OpenStore(const ReplayConfig& config, const RoutingShape& shape);

}  // namespace waybill
