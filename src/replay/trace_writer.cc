#include "replay/trace_writer.h"

#include <fmt/format.h>

#include <exception>
#include <utility>

#include "base/arithmetic.h"
#include "base/errors.h"

namespace waybill {
namespace {

// What a rollout keeps alive, if nothing else shares its blocks.
size_t HeldBytes(const Rollout& rollout) {
  const Trace& trace = rollout.trace;
  return sizeof rollout + rollout.tokens.size() * sizeof(TokenId) +
         Product(RoundUp(trace.rows(), kPageTokens), trace.moe_layers(), trace.top_k(),
                 sizeof(ExpertId));
}

// A trainer would replay a wrong trace without noticing, so none may leave the server.
void CheckRollout(const Rollout& rollout, const RoutingShape& shape) {
  const Trace& trace = rollout.trace;
  if (trace.rows() + 1 != rollout.tokens.size() || trace.moe_layers() != shape.moe_layers.size() ||
      std::cmp_not_equal(trace.top_k(), shape.top_k)) {
    throw Error(fmt::format("its shape is [{}, {}, {}], but {} tokens need [{} - 1, {}, {}]",
                            trace.rows(), trace.moe_layers(), trace.top_k(), rollout.tokens.size(),
                            rollout.tokens.size(), shape.moe_layers.size(), shape.top_k));
  }
  CheckRoutes(trace, shape.experts);
}

}  // namespace

TraceWriter::TraceWriter(const ReplayConfig& config, const RoutingShape& shape)
    : TraceWriter(OpenStore(config, shape), config, shape, {}) {}

TraceWriter::TraceWriter(std::unique_ptr<Store> store, const ReplayConfig& config,
                         RoutingShape shape, const TraceWriterOptions& options)
    : store_(std::move(store)), config_(config), shape_(std::move(shape)), options_(options) {
  for (int i = 0; i < options_.threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
  }
}

TraceWriter::~TraceWriter() = default;

void TraceWriter::Submit(Rollout rollout, Done done) {
  const size_t bytes = HeldBytes(rollout);
  const std::scoped_lock lock(mutex_);
  queue_.push_back({std::move(rollout), std::move(done), bytes, std::chrono::steady_clock::now()});
  ++counters_.queued;
  counters_.queued_bytes += bytes;
  submitted_.notify_one();
}

bool TraceWriter::Full() const { return counters().queued_bytes > options_.max_queued_bytes; }

void TraceWriter::WhenNotFull(std::function<void()> resume) {
  {
    const std::scoped_lock lock(mutex_);
    if (counters_.queued_bytes > options_.max_queued_bytes) {
      waiting_for_room_.push_back(std::move(resume));
      return;
    }
  }
  resume();
}

TraceWriterCounters TraceWriter::counters() const {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

void TraceWriter::Work(const std::stop_token& stop) {
  while (const std::optional<Job> job = Take(stop)) Finish(*job, Write(job->rollout));
}

// Empty only when a stop is requested and the queue has run dry.
std::optional<TraceWriter::Job> TraceWriter::Take(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (!submitted_.wait(lock, stop, [this] { return !queue_.empty(); })) return std::nullopt;
  Job job = std::move(queue_.front());
  queue_.pop_front();
  return job;
}

std::optional<std::string> TraceWriter::Write(const Rollout& rollout) {
  const std::string key = StoreKey(rollout.id, rollout.choice);
  try {
    CheckRolloutId(config_, "id", rollout.id);
    CheckRollout(rollout, shape_);
    Retry([&] { store_->Put(key, rollout); });
    if (const auto previous = PreviousTurnId(rollout.id); previous && config_.only_last_turn) {
      Retry([&] { store_->Erase(StoreKey(*previous, rollout.choice)); });
    }
    return std::nullopt;
  } catch (const std::exception& error) {
    return fmt::format("storing the routing trace {:?} failed: {}", key, error.what());
  }
}

void TraceWriter::Retry(const std::function<void()>& operation) {
  std::chrono::milliseconds backoff = options_.first_backoff;
  for (int attempt = 1;; ++attempt, backoff *= 2) {
    try {
      operation();
      return;
    } catch (const Error&) {
      if (attempt >= options_.attempts) throw;
      const std::scoped_lock lock(mutex_);
      ++counters_.retries;
    }
    std::this_thread::sleep_for(backoff);
  }
}

void TraceWriter::Finish(const Job& job, std::optional<std::string> error) {
  std::vector<std::function<void()>> resumed;
  {
    const std::scoped_lock lock(mutex_);
    --counters_.queued;
    counters_.queued_bytes -= job.bytes;
    ++(error ? counters_.failed : counters_.stored);
    counters_.seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - job.submitted).count();
    if (counters_.queued_bytes <= options_.max_queued_bytes) resumed.swap(waiting_for_room_);
  }
  job.done(std::move(error));
  for (const std::function<void()>& resume : resumed) resume();
}

}  // namespace waybill
