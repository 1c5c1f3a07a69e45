#include "engine/local_engine.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "base/hash.h"
#include "engine/recipients.h"
#include "scheduler/scheduler.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

// Far above the slowest step of a large model on a CPU.
constexpr std::chrono::minutes kStuckAfter{10};

RequestRules RulesOf(const EngineInfo& info) {
  return {.vocabulary = info.shape.vocabulary,
          .context = info.max_model_len,
          .max_logprobs = info.options.max_logprobs,
          .eos_tokens = info.eos_tokens,
          .has_tokenizer = info.tokenizer != nullptr,
          .records_routes = info.options.record_routes};
}

SchedulerOptions SchedulerOptionsOf(const EngineInfo& info, const StepLimits& limits) {
  return {.limits = limits,
          .pages = static_cast<int>(info.max_total_tokens / kPageTokens),
          .prefix_caching = info.options.prefix_caching,
          .vocabulary_size = info.shape.vocabulary,
          .vocabulary = info.tokenizer ? &info.tokenizer->vocabulary() : nullptr,
          .moe_layers = info.options.record_routes ? info.shape.moe_layers : 0,
          .top_k = info.shape.top_k,
          .speculation = info.options.speculation};
}

uint64_t RandomSeed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

void CountStep(EngineStats& stats, const Step& step, bool only_decodes, double seconds,
               double device_seconds) {
  const int rows = static_cast<int>(step.tokens.size());
  ++stats.steps;
  stats.rows += rows;
  stats.step_seconds += seconds;
  stats.device_seconds += device_seconds;
  stats.last_step_rows = rows;
  stats.last_step_seconds = seconds;
  if (only_decodes) {
    ++stats.decode_steps;
    stats.decode_rows += rows;
    stats.decode_seconds += seconds;
  }
}

class LocalEngine final : public Engine {
 public:
  LocalEngine(EngineInfo info, const StepLimits& limits, Forward forward)
      : info_(std::move(info)),
        rules_(RulesOf(info_)),
        seed_(info_.options.seed.value_or(RandomSeed())),
        forward_(std::move(forward)),
        scheduler_(SchedulerOptionsOf(info_, limits)),
        thread_([this] { RunThread(); }) {}

  ~LocalEngine() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  const EngineInfo& info() const override { return info_; }
  std::vector<RequestId> SubmitAll(std::vector<Request> requests, UpdateSink sink) override;
  void Abort(RequestId id) override;
  EngineStats Stats() const override;
  std::optional<std::string> Fault() const override;

 private:
  struct Submission {
    RequestId id = 0;
    CheckedRequest request;
    UpdateSink sink;
    Clock::time_point time;
  };

  void CheckOpen(size_t new_requests) const;
  void RunThread();
  bool TakeCommands();
  void RunStep();
  void PublishAndDeliver();
  void Fail(const std::string& cause);

  const EngineInfo info_;
  const RequestRules rules_;
  const uint64_t seed_;
  std::atomic<uint64_t> seeds_drawn_ = 0;

  mutable std::mutex mutex_;  // Guards this group, and is never held during a step or a sink.
  std::condition_variable wake_;
  std::vector<Submission> submissions_;
  std::vector<RequestId> aborts_;
  RequestId last_id_ = 0;
  size_t queued_requests_ = 0;  // In the scheduler.
  int submitted_choices_ = 0;   // Of submissions_.
  EngineStats published_stats_;
  std::optional<Clock::time_point> busy_since_;
  std::optional<std::string> failure_;
  bool stopping_ = false;

  // The step thread's own.
  Forward forward_;
  Scheduler scheduler_;
  Recipients recipients_;
  std::vector<Update> updates_;
  EngineStats stats_;
  Clock::time_point step_start_;  // The end of the last step, or of the last wait.

  std::thread thread_;
};

std::vector<RequestId> LocalEngine::SubmitAll(std::vector<Request> requests, UpdateSink sink) {
  std::vector<Submission> checked;
  checked.reserve(requests.size());
  for (Request& request : requests) {
    const uint64_t spare_seed = DeriveKey(seed_, seeds_drawn_++);
    checked.push_back({.request = CheckRequest(std::move(request), rules_, spare_seed),
                       .sink = sink,
                       .time = Clock::now()});
  }
  std::vector<RequestId> ids;
  const std::lock_guard lock(mutex_);
  CheckOpen(checked.size());
  for (Submission& submission : checked) {
    submission.id = ids.emplace_back(++last_id_);
    submitted_choices_ += submission.request.n;
    submissions_.push_back(std::move(submission));
  }
  wake_.notify_one();
  return ids;
}

void LocalEngine::CheckOpen(size_t new_requests) const {
  if (failure_) throw EngineFailedError(*failure_);
  if (stopping_) throw EngineFailedError("the engine is shutting down");
  const size_t waiting = queued_requests_ + submissions_.size();
  if (std::cmp_greater(waiting + new_requests, info_.options.max_queued_requests)) {
    throw QueueFullError(fmt::format("{} requests are waiting and the queue holds {}; retry later",
                                     waiting, info_.options.max_queued_requests));
  }
}

void LocalEngine::Abort(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (!failure_ && id <= last_id_) aborts_.push_back(id);
  wake_.notify_one();
}

EngineStats LocalEngine::Stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = published_stats_;
  stats.waiting += submitted_choices_;
  return stats;
}

std::optional<std::string> LocalEngine::Fault() const {
  const std::lock_guard lock(mutex_);
  if (failure_ || !busy_since_ || Clock::now() - *busy_since_ < kStuckAfter) return failure_;
  return fmt::format("a step has run for over {} minutes", kStuckAfter.count());
}

void LocalEngine::RunThread() {
  try {
    while (TakeCommands()) {
      if (!updates_.empty()) PublishAndDeliver();
      if (!scheduler_.Idle()) RunStep();
    }
    for (RequestId id : recipients_.OpenRequests()) {
      scheduler_.Interrupt(id, {.reason = FinishReason::kAbort}, updates_);
    }
    PublishAndDeliver();
  } catch (const std::exception& error) {
    Fail(error.what());
  }
}

// Waits until there is work. False when the engine is to stop.
bool LocalEngine::TakeCommands() {
  std::unique_lock lock(mutex_);
  if (scheduler_.Idle()) {
    busy_since_.reset();
    wake_.wait(lock, [this] { return stopping_ || !submissions_.empty() || !aborts_.empty(); });
    step_start_ = Clock::now();
  }
  busy_since_ = step_start_;
  const bool stopping = stopping_;
  std::vector<Submission> submissions = std::exchange(submissions_, {});
  const std::vector<RequestId> aborts = std::exchange(aborts_, {});
  queued_requests_ += submissions.size();
  published_stats_.waiting += std::exchange(submitted_choices_, 0);
  lock.unlock();

  for (Submission& submission : submissions) {
    recipients_.Add(submission.id, submission.request.n, std::move(submission.sink),
                    submission.time);
    scheduler_.Submit(submission.id, std::move(submission.request));
  }
  for (RequestId id : aborts) scheduler_.Interrupt(id, {.reason = FinishReason::kAbort}, updates_);
  return !stopping;
}

void LocalEngine::RunStep() {
  const Step& step = scheduler_.Plan();
  const Clock::time_point planned = Clock::now();
  const StepResult result = forward_(step);
  const Clock::duration on_device = Clock::now() - planned;
  for (RequestId id : scheduler_.newly_started()) recipients_.NoteStart(id, planned);
  scheduler_.Commit(result, updates_);
  const Clock::time_point now = Clock::now();
  const double seconds = Seconds(now - std::exchange(step_start_, now));
  scheduler_.NoteStepTime(seconds);
  CountStep(stats_, step, scheduler_.only_decodes(), seconds, Seconds(on_device));
  PublishAndDeliver();
}

// In this order, so that whoever has a request's last update finds it gone from the statistics.
void LocalEngine::PublishAndDeliver() {
  const SchedulerStats now = scheduler_.Stats();
  stats_.running = now.running;
  stats_.waiting = now.waiting;
  stats_.cache_usage = static_cast<double>(now.held_pages) * kPageTokens / info_.max_total_tokens;
  stats_.prompt_tokens = now.prompt_tokens;
  stats_.cached_tokens = now.cached_tokens;
  stats_.generated_tokens = now.generated_tokens;
  stats_.preemptions = now.preemptions;
  stats_.drafts = now.drafts;
  {
    const std::lock_guard lock(mutex_);
    published_stats_ = stats_;
    queued_requests_ = now.queued_requests;
  }
  recipients_.Deliver(updates_);
}

// Neither the device nor the scheduler can be trusted after an exception.
void LocalEngine::Fail(const std::string& cause) {
  const std::string message = fmt::format("the engine has failed and needs a restart: {}", cause);
  spdlog::error("{}", message);
  std::unique_lock lock(mutex_);
  failure_ = message;
  published_stats_.running = published_stats_.waiting = submitted_choices_ = 0;
  std::vector<Submission> submissions = std::exchange(submissions_, {});
  lock.unlock();
  for (Submission& submission : submissions) {
    recipients_.Add(submission.id, submission.request.n, std::move(submission.sink),
                    submission.time);
  }
  recipients_.EndAll({.reason = FinishReason::kError, .error = message});
}

}  // namespace

std::unique_ptr<Engine> MakeLocalEngine(EngineInfo info, const StepLimits& limits,
                                        Forward forward) {
  return std::make_unique<LocalEngine>(std::move(info), limits, std::move(forward));
}

}  // namespace waybill
