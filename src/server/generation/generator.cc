#include "server/generation/generator.h"

#include <fmt/format.h>

#include <utility>

#include "replay/rollout.h"

namespace waybill {
namespace {

constexpr int kWorkers = 2;

// A batch multiplies what a small body asks for, since each prompt gets its own settings.
void CheckSize(const Job& job) {
  constexpr size_t kMaxJobChoices = 65536;
  constexpr size_t kMaxSettingsBytes = size_t{256} << 20;
  const Request& settings = job.settings;
  if (job.prompts.size() * settings.n > kMaxJobChoices) {
    throw RequestError("n", fmt::format("n is {} for each of {} prompts, but a request may have at "
                                        "most {} choices; split the batch",
                                        settings.n, job.prompts.size(), kMaxJobChoices));
  }
  size_t bytes = settings.sampling.logit_bias.size() * sizeof(TokenBias);
  for (const std::string& stop : settings.stop.strings) bytes += stop.size();
  if (job.prompts.size() * bytes > kMaxSettingsBytes) {
    throw RequestError("prompt", fmt::format("stop and logit_bias take {} bytes for each of {} "
                                             "prompts, over {} in all; split the batch",
                                             bytes, job.prompts.size(), kMaxSettingsBytes));
  }
}

}  // namespace

std::unique_ptr<TraceWriter> MakeTraceWriter(const ReplayConfig& replay, const EngineInfo& info) {
  if (!replay.stores()) return nullptr;
  return std::make_unique<TraceWriter>(replay, RoutingShape{.layers = info.shape.layers,
                                                            .moe_layers = info.moe_layers,
                                                            .experts = info.shape.experts,
                                                            .shared_experts = info.shared_experts,
                                                            .top_k = info.shape.top_k,
                                                            .max_model_len = info.max_model_len});
}

Generator::Generator(Engine& engine, const Vocabulary& vocabulary, Metrics& metrics,
                     ReplayConfig replay, std::unique_ptr<TraceWriter> trace_writer)
    : replay_(std::move(replay)),
      trace_writer_(std::move(trace_writer)),
      services_{.engine = engine,
                .vocabulary = vocabulary,
                .trace_writer = trace_writer_.get(),
                .metrics = metrics,
                .workers = workers_,
                .on_end = [this](const auto& generation) { Forget(generation); }} {
  workers_.Start(kWorkers);
}

void Generator::Start(Job job, const std::shared_ptr<Responder>& responder,
                      Generation::Clock::time_point arrival) {
  CheckSize(job);
  if (trace_writer_) CheckRolloutId(replay_, job.rollout_field, job.rollout_id);
  const auto generation =
      std::make_shared<Generation>(services_, std::move(job), responder, arrival);
  {
    const std::lock_guard lock(mutex_);
    open_.insert(generation);
    if (draining_) generation->Abort();
  }
  responder->OnHangUp([weak = std::weak_ptr(generation)] {
    if (const auto abandoned = weak.lock()) abandoned->Abandon();
  });
  const auto admit = [generation] { generation->Admit(); };
  trace_writer_ ? trace_writer_->WhenNotFull(admit) : admit();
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
  open_.erase(generation);
  if (open_.empty()) emptied_.notify_all();
}

}  // namespace waybill
