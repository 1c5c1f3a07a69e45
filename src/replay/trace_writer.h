#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "replay/config.h"
#include "replay/rollout.h"
#include "replay/store.h"

namespace waybill {

struct TraceWriterCounters {
  static constexpr std::array kSecondsBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,
                                                0.25,  0.5,    1.0,   2.5,  10.0,  60.0};

  // Now: submitted, and neither stored nor failed yet.
  size_t queued = 0;
  size_t queued_bytes = 0;
  // Since the start.
  uint64_t stored = 0;
  uint64_t failed = 0;
  uint64_t batches = 0;
  uint64_t retries = 0;
  double seconds = 0;  // From submission to the end, summed over the stored and the failed.
  std::array<uint64_t, kSecondsBounds.size()> within{};  // How many of them met each bound.
};

// Checks finished traces and puts them into a store, on threads of its own. A thread takes as
// many waiting traces as the store likes, and never waits for more. Thread-safe.
// The queue's bound is kept by the caller, who starts no new rollout while it is full.
class TraceWriter {
 public:
  // Told why the trace was not stored, or nothing once it is. Callbacks run on the writer's
  // threads, and must neither block nor throw.
  using Done = std::function<void(std::optional<std::string> error)>;

  // Writes to OpenStore(config, shape), and throws as that does.
  TraceWriter(const ReplayConfig& config, const RoutingShape& shape);
  TraceWriter(std::unique_ptr<Store> store, ReplayConfig config, RoutingShape shape);
  // Returns once every submitted trace has been stored or has failed.
  ~TraceWriter();

  // Never blocks and never drops, even when full. Calls `done` exactly once.
  void Submit(Rollout rollout, Done done);

  // `observer` is told each time that the queue passes max_queued_bytes, either way. It must
  // neither block nor call the writer. Requires that nothing has been submitted.
  void ObserveFullness(std::function<void(bool full)> observer);

  TraceWriterCounters counters() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Ticket {
    Done done;
    size_t bytes = 0;
    Clock::time_point submitted;
  };
  struct Job {
    Rollout rollout;
    Ticket ticket;
  };

  void Work(const std::stop_token& stop);
  std::vector<Job> TakeBatch(const std::stop_token& stop);
  void Write(std::vector<Job> batch);
  void PutAndErase(std::span<const Rollout> rollouts, Clock::time_point deadline);
  void Retry(const std::function<void()>& operation, Clock::time_point deadline);
  void Finish(const Ticket& ticket, std::optional<std::string> error);
  void SetQueuedBytes(size_t bytes);

  const std::unique_ptr<Store> store_;
  const ReplayConfig config_;
  const RoutingShape shape_;

  mutable std::mutex mutex_;
  std::condition_variable_any submitted_;
  std::deque<Job> queue_;
  std::function<void(bool)> observer_ = [](bool) {};
  TraceWriterCounters counters_;

  std::vector<std::jthread> threads_;  // Last, so that they end before what they use.
};

}  // namespace waybill
