#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "device/blocks.h"

namespace waybill {

// How many rows have chosen each expert. Every rank waits for the slowest step thread, so that one
// only copies its routes, and a thread of the counter's own counts them. Thread-safe.
class ExpertCounter {
 public:
  explicit ExpertCounter(const DecoderShape& shape);

  void Add(std::span<const ExpertId> routes);  // As in StepResult.
  std::vector<int64_t> Read();                 // [moe_layer][expert], of all that was added.

 private:
  void CountPending();

  const size_t experts_, top_k_;
  std::mutex pending_mutex_;
  std::condition_variable_any wake_;
  std::vector<ExpertId> pending_;
  std::mutex counts_mutex_;
  std::vector<ExpertId> in_hand_;  // Swapped with pending_, so that neither allocates again.
  std::vector<int64_t> counts_;
  std::jthread thread_;
};

}  // namespace waybill
