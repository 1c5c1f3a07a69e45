#include "replay/trace_writer.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <csignal>
#include <exception>
#include <utility>

#include "base/arithmetic.h"
#include "base/errors.h"

namespace waybill {
namespace {

using namespace std::chrono_literals;

constexpr int kThreads = 4;
constexpr size_t kMaxBatchBytes = size_t{8} << 20;  // Beyond this, a round trip's cost is noise.
constexpr auto kFirstBackoff = 50ms;
constexpr auto kLongestBackoff = 1000ms;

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
  CheckRows(trace, 0, shape);
}

std::string Explain(const Rollout& rollout, std::string_view cause) {
  return fmt::format("storing the routing trace {:?} failed: {}",
                     StoreKey(rollout.id, rollout.choice), cause);
}

// A closed connection or a limit on file sizes must fail a write, not end the process.
void BlockWriteSignalsInThisThread() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

TraceWriter::TraceWriter(const ReplayConfig& config, const RoutingShape& shape)
    : TraceWriter(OpenStore(config, shape), config, shape) {}

TraceWriter::TraceWriter(std::unique_ptr<Store> store, ReplayConfig config, RoutingShape shape)
    : store_(std::move(store)), config_(std::move(config)), shape_(std::move(shape)) {
  for (int i = 0; i < kThreads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
  }
}

TraceWriter::~TraceWriter() = default;

void TraceWriter::Submit(Rollout rollout, Done done) {
  const size_t bytes = HeldBytes(rollout);
  const std::scoped_lock lock(mutex_);
  queue_.push_back({std::move(rollout), {std::move(done), bytes, Clock::now()}});
  ++counters_.queued;
  SetQueuedBytes(counters_.queued_bytes + bytes);
  submitted_.notify_one();
}

void TraceWriter::ObserveFullness(std::function<void(bool)> observer) {
  const std::scoped_lock lock(mutex_);
  observer_ = std::move(observer);
}

TraceWriterCounters TraceWriter::counters() const {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

void TraceWriter::Work(const std::stop_token& stop) {
  BlockWriteSignalsInThisThread();
  for (auto batch = TakeBatch(stop); !batch.empty(); batch = TakeBatch(stop)) {
    Write(std::move(batch));
  }
}

// Empty only when a stop is requested and the queue has run dry.
std::vector<TraceWriter::Job> TraceWriter::TakeBatch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  submitted_.wait(lock, stop, [this] { return !queue_.empty(); });
  std::vector<Job> batch;
  for (size_t bytes = 0; !queue_.empty() && batch.size() < store_->max_batch();) {
    bytes += queue_.front().ticket.bytes;
    if (bytes > kMaxBatchBytes && !batch.empty()) break;
    batch.push_back(std::move(queue_.front()));
    queue_.pop_front();
  }
  counters_.batches += !batch.empty();
  return batch;
}

void TraceWriter::Write(std::vector<Job> batch) {
  std::vector<Rollout> rollouts;
  std::vector<Ticket> tickets;
  for (Job& job : batch) {
    try {
      CheckRolloutId(config_, "id", job.rollout.id);
      CheckRollout(job.rollout, shape_);
      rollouts.push_back(std::move(job.rollout));
      tickets.push_back(std::move(job.ticket));
    } catch (const Error& error) {
      Finish(job.ticket, Explain(job.rollout, error.what()));
    }
  }
  if (rollouts.empty()) return;
  std::optional<std::string> cause;
  try {
    PutAndErase(rollouts, tickets.back().submitted + std::chrono::seconds(config_.retry_seconds));
  } catch (const std::exception& error) {
    cause = error.what();
  }
  for (size_t i = 0; i < tickets.size(); ++i) {
    Finish(tickets[i], cause ? std::optional(Explain(rollouts[i], *cause)) : std::nullopt);
  }
}

void TraceWriter::PutAndErase(std::span<const Rollout> rollouts, Clock::time_point deadline) {
  Retry([&] { store_->Put(rollouts); }, deadline);
  if (!config_.only_last_turn) return;
  std::vector<std::string> superseded;
  for (const Rollout& rollout : rollouts) {
    if (const auto previous = PreviousTurnId(rollout.id)) {
      superseded.push_back(StoreKey(*previous, rollout.choice));
    }
  }
  if (!superseded.empty()) Retry([&] { store_->Erase(superseded); }, deadline);
}

// The deadline runs from submission, so a dead store fails a long queue as fast as a short one.
// There is always a second attempt, since the first may only have found a stale connection.
void TraceWriter::Retry(const std::function<void()>& operation, Clock::time_point deadline) {
  for (auto backoff = 0ms;; backoff = std::clamp(2 * backoff, kFirstBackoff, kLongestBackoff)) {
    std::this_thread::sleep_for(std::min<Clock::duration>(backoff, deadline - Clock::now()));
    try {
      operation();
      return;
    } catch (const Error&) {
      if (backoff > 0ms && Clock::now() >= deadline) throw;
      const std::scoped_lock lock(mutex_);
      ++counters_.retries;
    }
  }
}

void TraceWriter::Finish(const Ticket& ticket, std::optional<std::string> error) {
  if (error) spdlog::error("{}", *error);
  {
    const std::scoped_lock lock(mutex_);
    --counters_.queued;
    SetQueuedBytes(counters_.queued_bytes - ticket.bytes);
    ++(error ? counters_.failed : counters_.stored);
    const double seconds = std::chrono::duration<double>(Clock::now() - ticket.submitted).count();
    counters_.seconds += seconds;
    for (size_t i = 0; i < counters_.within.size(); ++i) {
      counters_.within[i] += seconds <= TraceWriterCounters::kSecondsBounds[i];
    }
  }
  ticket.done(std::move(error));
}

// Requires the lock, which also keeps the observer's news in order.
void TraceWriter::SetQueuedBytes(size_t bytes) {
  const bool was_full = std::exchange(counters_.queued_bytes, bytes) > config_.max_queued_bytes;
  const bool full = bytes > config_.max_queued_bytes;
  if (full != was_full) observer_(full);
}

}  // namespace waybill
