#include "engine/ranks/expert_counter.h"

namespace waybill {
namespace {

// Ids that are worth waking the thread for.
constexpr size_t kBatch = 1 << 20;

}  // namespace

ExpertCounter::ExpertCounter(const DecoderShape& shape)
    : experts_(shape.experts),
      top_k_(shape.top_k),
      counts_(shape.moe_layers * experts_),
      thread_([this](const std::stop_token& stop) {
        std::unique_lock lock(pending_mutex_);
        while (wake_.wait(lock, stop, [this] { return pending_.size() >= kBatch; })) {
          lock.unlock();
          CountPending();
          lock.lock();
        }
      }) {}

void ExpertCounter::Add(std::span<const ExpertId> routes) {
  const std::lock_guard lock(pending_mutex_);
  pending_.insert(pending_.end(), routes.begin(), routes.end());
  if (pending_.size() >= kBatch) wake_.notify_one();
}

std::vector<int64_t> ExpertCounter::Read() {
  CountPending();
  const std::lock_guard lock(counts_mutex_);
  return counts_;
}

void ExpertCounter::CountPending() {
  const std::lock_guard counting(counts_mutex_);
  in_hand_.clear();
  {
    const std::lock_guard lock(pending_mutex_);
    in_hand_.swap(pending_);
  }
  for (size_t next = 0; next < in_hand_.size();) {
    for (size_t layer_start = 0; layer_start < counts_.size(); layer_start += experts_) {
      for (size_t k = 0; k < top_k_; ++k) ++counts_[layer_start + in_hand_[next++]];
    }
  }
}

}  // namespace waybill
