#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "replay/config.h"
#include "replay/rollout.h"
#include "replay/store.h"

namespace waybill {

struct TraceWriterOptions {
  size_t max_queued_bytes = size_t{1} << 30;
  int threads = 4;
  int attempts = 4;
  std::chrono::milliseconds first_backoff{50};  // Doubles with each retry.
};

struct TraceWriterCounters {
  // Now: submitted, and neither stored nor failed yet.
  size_t queued = 0;
  size_t queued_bytes = 0;
  // Since the start.
  uint64_t stored = 0;
  uint64_t failed = 0;
  uint64_t retries = 0;
  double seconds = 0;  // From submission to the end, summed over the stored and the failed.
};

// Checks finished traces and puts them into a store, on threads of its own. Thread-safe.
// The queue's bound is kept by the caller, who admits no new request while Full().
class TraceWriter {
 public:
  // Told why the trace was not stored, or nothing once it is. Callbacks run on the writer's
  // threads, and must neither block nor throw.
  using Done = std::function<void(std::optional<std::string> error)>;

  // Writes to OpenStore(config, shape), and throws as that does.
  TraceWriter(const ReplayConfig& config, const RoutingShape& shape);
  TraceWriter(std::unique_ptr<Store> store, const ReplayConfig& config, RoutingShape shape,
              const TraceWriterOptions& options);
  // Returns once every submitted trace has been stored or has failed.
  ~TraceWriter();

  // Never blocks and never drops, even when Full(). Calls `done` exactly once.
  void Submit(Rollout rollout, Done done);

  bool Full() const;
  // Calls `resume` once: here and now unless Full(), else as soon as there is room.
  void WhenNotFull(std::function<void()> resume);

  TraceWriterCounters counters() const;

 private:
  struct Job {
    Rollout rollout;
    Done done;
    size_t bytes = 0;
    std::chrono::steady_clock::time_point submitted;
  };

  void Work(const std::stop_token& stop);
  std::optional<Job> Take(const std::stop_token& stop);
  std::optional<std::string> Write(const Rollout& rollout);
  void Retry(const std::function<void()>& operation);
  void Finish(const Job& job, std::optional<std::string> error);

  const std::unique_ptr<Store> store_;
  const ReplayConfig config_;
  const RoutingShape shape_;
  const TraceWriterOptions options_;

  mutable std::mutex mutex_;
  std::condition_variable_any submitted_;
  std::deque<Job> queue_;
  std::vector<std::function<void()>> waiting_for_room_;
  TraceWriterCounters counters_;

  std::vector<std::jthread> threads_;  // Last, so that they end before what they use.
};

}  // namespace waybill
