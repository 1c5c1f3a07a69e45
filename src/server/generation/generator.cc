#include "server/generation/generator.h"

#include <utility>

#include "replay/rollout.h"

namespace waybill {
namespace {

constexpr int kWorkers = 2;

}  // namespace

std::unique_ptr<TraceWriter> MakeTraceWriter(const ReplayConfig& replay, const EngineInfo& info) {
  if (!replay.stores()) return nullptr;
  return std::make_unique<TraceWriter>(replay, RoutingShapeOf(info));
}

Generator::Generator(Engine& engine, const ServedModel& model, Metrics& metrics,
                     std::unique_ptr<TraceWriter> trace_writer)
    : replay_(model.options().replay),
      trace_writer_(std::move(trace_writer)),
      services_{.engine = engine,
                .vocabulary = model.vocabulary(),
                .max_reply_scores = model.options().max_reply_scores,
                .trace_writer = trace_writer_.get(),
                .metrics = metrics,
                .workers = workers_,
                .on_end = [this](const auto& generation) { Forget(generation); }} {
  if (trace_writer_) {
    trace_writer_->ObserveFullness([&engine](bool full) { engine.HoldAdmission(full); });
  }
  workers_.Start(kWorkers);
}

void Generator::Start(Job job, const std::shared_ptr<Responder>& responder,
                      Generation::Clock::time_point arrival) {
  for (const JobItem& item : job.batch.items()) {
    if (trace_writer_) CheckRolloutId(replay_, item.rollout.field, item.rollout.id);
  }
  const auto generation =
      std::make_shared<Generation>(services_, std::move(job), responder, arrival);
  {
    const std::lock_guard lock(mutex_);
    open_.insert(generation);
    for (size_t prompt = 0; prompt < generation->prompts(); ++prompt) {
      items_.emplace(generation->id(prompt), generation.get(), prompt);
    }
    if (draining_) generation->Abort();
  }
  responder->OnHangUp([weak = std::weak_ptr(generation)] {
    if (const auto abandoned = weak.lock()) abandoned->Abandon();
  });
  generation->Admit();
}

void Generator::Abort(std::span<const std::string_view> ids) {
  const std::lock_guard lock(mutex_);
  for (const std::string_view id : std::set(ids.begin(), ids.end())) {
    for (auto item = items_.lower_bound({id, nullptr, 0}); item != items_.end(); ++item) {
      const auto& [name, generation, prompt] = *item;
      if (name != id) break;
      generation->Abort(prompt);
    }
  }
}

void Generator::Drain() {
  std::unique_lock lock(mutex_);
  draining_ = true;
  for (const auto& generation : open_) generation->Abort();
  emptied_.wait(lock, [this] { return open_.empty(); });
}

TraceWriterCounters Generator::trace_counters() const {
  return trace_writer_ ? trace_writer_->counters() : TraceWriterCounters();
}

void Generator::Forget(const std::shared_ptr<Generation>& generation) {
  const std::lock_guard lock(mutex_);
  for (size_t prompt = 0; prompt < generation->prompts(); ++prompt) {
    items_.erase({generation->id(prompt), generation.get(), prompt});
  }
  open_.erase(generation);
  if (open_.empty()) emptied_.notify_all();
}

}  // namespace waybill
