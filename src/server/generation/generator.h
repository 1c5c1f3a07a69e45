#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string_view>
#include <tuple>
#include <unordered_set>

#include "replay/config.h"
#include "server/generation/generation.h"
#include "server/served_model.h"

namespace waybill {

// Null unless `replay` is enabled. Throws ConfigError if the store cannot be used.
std::unique_ptr<TraceWriter> MakeTraceWriter(const ReplayConfig& replay, const EngineInfo& info);

// Runs the jobs of every dialect, and stores their traces before it answers them. Thread-safe.
class Generator {
 public:
  // The references must outlive it. Without a `trace_writer`, no trace is stored.
  Generator(Engine& engine, const ServedModel& model, Metrics& metrics,
            std::unique_ptr<TraceWriter> trace_writer);

  // Answers `responder` in time. While the trace writer is full, the job waits. Throws RequestError
  // for a job that is refused outright.
  void Start(Job job, const std::shared_ptr<Responder>& responder,
             Generation::Clock::time_point arrival);

  // Ends the items that have one of these ids, with their output so far.
  void Abort(std::span<const std::string_view> ids);

  // Aborts the open jobs and any later ones, and returns once those that are open have ended.
  void Drain();

  // All zero if no traces are stored.
  TraceWriterCounters trace_counters() const;

 private:
  // An id, the job that has it, and which of that job's prompts.
  using NamedItem = std::tuple<std::string_view, Generation*, size_t>;

  void Forget(const std::shared_ptr<Generation>& generation);

  const ReplayConfig& replay_;
  const std::unique_ptr<TraceWriter> trace_writer_;

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::unordered_set<std::shared_ptr<Generation>> open_;
  std::set<NamedItem> items_;  // Of the open jobs.
  bool draining_ = false;

  const Generation::Services services_;
  WorkerPool workers_;  // Last, so that they end before what they use.
};

}  // namespace waybill
