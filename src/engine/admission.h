#pragma once

#include <atomic>
#include <cstdint>

#include "engine/engine.h"
#include "scheduler/checked_request.h"

namespace waybill {

// What an engine decides about a request on the caller's thread. Thread-safe.
class Admission {
 public:
  explicit Admission(const EngineInfo& info);

  // Throws RequestError.
  CheckedRequest Check(Request request);
  // Throws QueueFullError.
  void CheckRoom(size_t waiting, size_t arriving) const;

 private:
  const RequestRules rules_;
  const size_t queue_size_;
  const uint64_t seed_;
  std::atomic<uint64_t> seeds_drawn_;
};

}  // namespace waybill
