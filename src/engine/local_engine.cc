#include "engine/local_engine.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/arithmetic.h"
#include "base/wire.h"
#include "engine/admission.h"
#include "engine/control/controller.h"
#include "engine/ranks/expert_counter.h"
#include "engine/recipients.h"
#include "parallel/group/pace.h"
#include "scheduler/scheduler.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

// Far above the slowest step of a large model on a CPU.
constexpr std::chrono::minutes kStuckAfter{10};

constexpr const char* kTorn =
    "a weight update failed while it wrote in place, so the weights are a mixture; send a whole "
    "one";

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

RankLoad LoadOf(const Step& step) {
  return {.rows = static_cast<int>(step.tokens.size()),
          .proposals = static_cast<int>(step.proposals.size()),
          .drafts = step.drafts};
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

// What the device would report if every choice of expert were the row's position, modulo 2^16.
std::vector<ExpertId> PositionsAsRoutes(const Step& step, const DecoderShape& shape) {
  std::vector<ExpertId> ids;
  for (const Range& range : step.ranges) {
    for (int row = 0; row < range.count; ++row) {
      ids.insert(ids.end(), Product(shape.moe_layers, shape.top_k),
                 static_cast<ExpertId>(range.first_position + row));
    }
  }
  return ids;
}

class LocalEngine final : public Engine {
 public:
  LocalEngine(EngineInfo info, const StepLimits& limits, std::unique_ptr<LoadedModel> model,
              std::shared_ptr<Group> group)
      : info_(std::move(info)),
        admission_(info_),
        pace_(std::move(group), /*lockstep=*/info_.shape.exchange.ranks > 1),
        expert_counter_(info_.shape),
        model_(std::move(model)),
        scheduler_(SchedulerOptionsOf(info_, limits)),
        controller_(info_, *model_, scheduler_, pace_, updates_),
        thread_([this] { RunThread(); }) {}

  ~LocalEngine() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    pace_.group().Stop();
    pace_.group().Wake();
    thread_.join();
  }

  const EngineInfo& info() const override { return info_; }
  std::vector<RequestId> SubmitAll(std::vector<Request> requests, UpdateSink sink) override;
  void Abort(RequestId id) override;
  void HoldAdmission(bool held) override;
  control::Outcome Control(const control::Command& command,
                           const std::stop_token& shutdown) override {
    return controller_.Give(command, shutdown);
  }
  control::State state() const override { return controller_.state(); }
  EngineStats Stats() const override;
  std::vector<int64_t> ExpertTokens() const override { return expert_counter_.Read(); }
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
  bool TakeRequests();
  void Obey(std::vector<RankCommand> commands);
  void NoteBusy(std::optional<Clock::time_point> since);
  void RunStep(const Step& step, std::vector<RankLoad> loads);
  void Commit(const Step& step, const StepResult& result, Clock::time_point planned);
  void AdaptDrafts(double seconds, bool shared);
  void SendNews();
  void Publish();
  void Fail(const std::string& cause);

  const EngineInfo info_;
  Admission admission_;
  Pace pace_;
  mutable ExpertCounter expert_counter_;

  mutable std::mutex mutex_;  // Guards this group, and is never held during a step or a sink.
  std::vector<Submission> submissions_;
  std::vector<RequestId> aborts_;
  RequestId last_id_ = 0;
  size_t queued_requests_ = 0;  // In the scheduler.
  int submitted_choices_ = 0;   // Of submissions_.
  EngineStats published_stats_;
  std::optional<Clock::time_point> busy_since_;
  std::optional<std::string> failure_;
  bool admission_held_ = false;
  bool stopping_ = false;

  // The step thread's own.
  const std::unique_ptr<LoadedModel> model_;
  Scheduler scheduler_;
  Step step_with_loads_;
  Recipients recipients_;
  std::vector<Update> updates_;
  size_t committed_updates_ = 0;  // The first of those, which stand even if the engine fails.
  control::Controller controller_;
  EngineStats stats_;
  Clock::time_point step_start_ = Clock::now();  // The end of the last step, or of the last wait.

  std::thread thread_;
};

std::vector<RequestId> LocalEngine::SubmitAll(std::vector<Request> requests, UpdateSink sink) {
  std::vector<Submission> checked;
  checked.reserve(requests.size());
  for (Request& request : requests) {
    checked.push_back(
        {.request = admission_.Check(std::move(request)), .sink = sink, .time = Clock::now()});
  }
  std::vector<RequestId> ids;
  const std::lock_guard lock(mutex_);
  CheckOpen(checked.size());
  for (Submission& submission : checked) {
    submission.id = ids.emplace_back(++last_id_);
    submitted_choices_ += submission.request.n;
    submissions_.push_back(std::move(submission));
  }
  pace_.group().Wake();
  return ids;
}

void LocalEngine::CheckOpen(size_t new_requests) const {
  if (failure_) throw EngineFailedError(*failure_);
  if (stopping_) throw EngineFailedError("the engine is shutting down");
  if (controller_.state().torn) throw EngineFailedError(kTorn);
  admission_.CheckRoom(queued_requests_ + submissions_.size(), new_requests);
}

void LocalEngine::Abort(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (!failure_ && id <= last_id_) aborts_.push_back(id);
  pace_.group().Wake();
}

void LocalEngine::HoldAdmission(bool held) {
  const std::lock_guard lock(mutex_);
  admission_held_ = held;
  pace_.group().Wake();
}

EngineStats LocalEngine::Stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = published_stats_;
  stats.waiting += submitted_choices_;
  return stats;
}

std::optional<std::string> LocalEngine::Fault() const {
  if (const auto cause = pace_.group().failure()) return FailureMessage(*cause);
  if (controller_.state().torn) return kTorn;
  const std::lock_guard lock(mutex_);
  if (!busy_since_ || Clock::now() - *busy_since_ < kStuckAfter) return std::nullopt;
  return fmt::format("a step has run for over {} minutes", kStuckAfter.count());
}

void LocalEngine::RunThread() {
  try {
    const Step no_rows;
    for (bool last = false; !last;) {
      const bool stopping = TakeRequests();
      pace_.group().Check();  // The aborts that follow a failure must not hide it.
      const bool plans = !controller_.halted() && !scheduler_.Idle();
      // Other ranks may be long in coming to the step.
      if (!plans || info_.shape.exchange.ranks > 1) SendNews();
      const Step& step = plans ? scheduler_.Plan() : no_rows;
      Round round = pace_.Next(LoadOf(step), stopping);
      if (round.runs) {
        RunStep(step, std::move(round.loads));
      } else {
        step_start_ = Clock::now();
      }
      if (!round.commands.empty()) Obey(std::move(round.commands));
      last = round.last;
    }
  } catch (const std::exception& error) {
    Fail(error.what());
  }
}

// True when the engine is to stop. Every request has then been aborted.
bool LocalEngine::TakeRequests() {
  std::unique_lock lock(mutex_);
  const bool stopping = stopping_;
  scheduler_.HoldAdmission(admission_held_ || controller_.holds_admission());
  std::vector<Submission> submissions = std::exchange(submissions_, {});
  std::vector<RequestId> aborts = std::exchange(aborts_, {});
  queued_requests_ += submissions.size();
  published_stats_.waiting += std::exchange(submitted_choices_, 0);
  lock.unlock();

  for (Submission& submission : submissions) {
    recipients_.Add(submission.id, submission.request.n, std::move(submission.sink),
                    submission.time);
    scheduler_.Submit(submission.id, std::move(submission.request));
  }
  if (stopping) aborts = recipients_.OpenRequests();
  for (RequestId id : aborts) scheduler_.Interrupt(id, {.reason = FinishReason::kAbort}, updates_);
  return stopping;
}

void LocalEngine::Obey(std::vector<RankCommand> commands) {
  TakeRequests();  // A command concerns all that were submitted before it.
  SendNews();      // It may take long.
  for (RankCommand& command : commands) {
    controller_.Apply(std::move(command));
    Publish();
    SendNews();
  }
  step_start_ = Clock::now();
}

void LocalEngine::NoteBusy(std::optional<Clock::time_point> since) {
  const std::lock_guard lock(mutex_);
  busy_since_ = since;
}

// With no rows of its own, a rank only serves its experts to the others.
void LocalEngine::RunStep(const Step& step, std::vector<RankLoad> loads) {
  const bool shared = !loads.empty();
  if (shared) {
    step_with_loads_ = step;
    step_with_loads_.loads = std::move(loads);
  }
  const Clock::time_point planned = Clock::now();
  NoteBusy(planned);
  // Waking clients' threads and faulting in new pages take a twentieth of a short step.
  const StepResult result = model_->Run(shared ? step_with_loads_ : step, [&] {
    SendNews();
    if (!step.tokens.empty()) scheduler_.PrepareCommit();
  });
  NoteBusy(std::nullopt);
  // A device that was cut off from a failed rank can report success, with wrong sums.
  pace_.group().Check();
  for (const int stage : {0, 1}) stats_.sent_bytes[stage] += result.sent_bytes[stage];
  if (step.tokens.empty()) {
    step_start_ = Clock::now();
  } else {
    Commit(step, result, planned);
  }
  Publish();
  if (scheduler_.adapts_drafts()) {
    AdaptDrafts(step.tokens.empty() ? 0 : stats_.last_step_seconds, shared);
  }
}

// A shared step lasts as long as the slowest rank makes it. To a rank that judged alone, drafts
// would seem free as soon as another used them, so all judge by the same news and choose alike.
void LocalEngine::AdaptDrafts(double seconds, bool shared) {
  const DraftNews own = scheduler_.TakeDraftNews(seconds);
  if (!shared) return scheduler_.AdaptDrafts(own);
  DraftNews all;
  for (const std::string& text : pace_.group().Gather(wire::Encode(own))) {
    all.Add(wire::Decode<DraftNews>(text));
  }
  scheduler_.AdaptDrafts(all);
}

void LocalEngine::Commit(const Step& step, const StepResult& result, Clock::time_point planned) {
  const Clock::duration on_device = Clock::now() - planned;
  for (RequestId id : scheduler_.newly_started()) recipients_.NoteStart(id, planned);
  StepResult recorded = result;
  std::vector<ExpertId> positions;
  if (info_.options.record_positions) {
    recorded.routes = positions = PositionsAsRoutes(step, info_.shape);
  }
  scheduler_.Commit(recorded, updates_);
  committed_updates_ = updates_.size();
  expert_counter_.Add(result.routes);
  const Clock::time_point now = Clock::now();
  const double seconds = Seconds(now - std::exchange(step_start_, now));
  CountStep(stats_, step, scheduler_.only_decodes(), seconds, Seconds(on_device));
}

// In this order, so that whoever has a request's last update finds it gone from the statistics, and
// whoever has an answer has the updates that came before it.
void LocalEngine::SendNews() {
  if (!updates_.empty()) Publish();
  committed_updates_ = 0;
  recipients_.Deliver(updates_);
  controller_.SendAnswers();
}

void LocalEngine::Publish() {
  const SchedulerStats now = scheduler_.Stats();
  stats_.running = now.running;
  stats_.waiting = now.waiting;
  stats_.cache_usage = static_cast<double>(now.held_pages) * kPageTokens / info_.max_total_tokens;
  stats_.prompt_tokens = now.prompt_tokens;
  stats_.cached_tokens = now.cached_tokens;
  stats_.generated_tokens = now.generated_tokens;
  stats_.preemptions = now.preemptions;
  stats_.drafts = now.drafts;
  const std::lock_guard lock(mutex_);
  published_stats_ = stats_;
  queued_requests_ = now.queued_requests;
}

// Neither the device nor the scheduler can be trusted after an exception.
void LocalEngine::Fail(const std::string& cause) {
  pace_.group().Fail(cause);
  const std::string message = FailureMessage(*pace_.group().failure());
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
  updates_.resize(committed_updates_);
  recipients_.Deliver(updates_);
  recipients_.EndAll({.reason = FinishReason::kError, .error = message});
}

}  // namespace

std::unique_ptr<Engine> MakeLocalEngine(EngineInfo info, const StepLimits& limits,
                                        std::unique_ptr<LoadedModel> model,
                                        std::shared_ptr<Group> group) {
  return std::make_unique<LocalEngine>(std::move(info), limits, std::move(model), std::move(group));
}

}  // namespace waybill
