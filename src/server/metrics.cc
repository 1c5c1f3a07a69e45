#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <limits>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "replay/trace_writer.h"

namespace waybill {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

prometheus::Histogram& AddHistogram(prometheus::Registry& registry, const char* name,
                                    const char* help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add(
      {},
      prometheus::Histogram::BucketBoundaries{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                              0.5, 1, 2.5, 5, 10, 25, 60, 150, 600, 1800});
}

// Values that are kept elsewhere, and read when they are asked for.
struct Readings {
  void Gauge(const char* name, const char* help, double value, Labels labels = {}) {
    families.push_back({name, help, prometheus::MetricType::Gauge, {{}}});
    families.back().metric[0].label = std::move(labels);
    families.back().metric[0].gauge.value = value;
  }

  void Counter(const char* name, const char* help, double value, Labels labels = {}) {
    families.push_back({name, help, prometheus::MetricType::Counter, {{}}});
    families.back().metric[0].label = std::move(labels);
    families.back().metric[0].counter.value = value;
  }

  std::vector<prometheus::MetricFamily> families;
};

void AddFastDeploy(Readings& out, const EngineStats& engine) {
  out.Gauge("fastdeploy:num_requests_running", "Choices that hold pages.", engine.running);
  out.Gauge("fastdeploy:num_requests_waiting", "Other open choices.", engine.waiting);
  out.Gauge("fastdeploy:gpu_cache_usage_perc", "Share of pages held.", engine.cache_usage);
  out.Counter("fastdeploy:prompt_tokens_total", "Prompt tokens.", engine.prompt_tokens);
  out.Counter("fastdeploy:generation_tokens_total", "New tokens.", engine.generated_tokens);
  out.Counter("fastdeploy:prefix_cache_token_num", "Cached prompt tokens.", engine.cached_tokens);
  out.Counter("fastdeploy:spec_decode_num_draft_tokens_total", "Drafts verified.",
              engine.drafts.proposed);
  out.Counter("fastdeploy:spec_decode_num_accepted_tokens_total", "Drafts accepted.",
              engine.drafts.accepted);
}

void AddVllm(Readings& out, const std::string& model_name, const EngineInfo& info,
             const EngineStats& engine) {
  const Labels labels = {{"engine", "0"}, {"model_name", model_name}};
  out.Gauge("vllm:num_requests_running", "Choices that hold pages.", engine.running, labels);
  out.Gauge("vllm:num_requests_waiting", "Other open choices.", engine.waiting, labels);
  out.Gauge("vllm:kv_cache_usage_perc", "Share of pages held.", engine.cache_usage, labels);
  out.Counter("vllm:num_preemptions_total", "Pre-emptions.", engine.preemptions, labels);
  out.Gauge("vllm:cache_config_info", "The cache's size.", 1,
            {{"engine", "0"},
             {"block_size", std::to_string(kPageTokens)},
             {"num_gpu_blocks", std::to_string(info.max_total_tokens / kPageTokens)},
             {"kv_cache_size_tokens", std::to_string(info.max_total_tokens)}});
}

void AddSteps(Readings& out, const EngineStats& engine) {
  out.Counter("waybill:steps_total", "Steps.", engine.steps);
  out.Counter("waybill:step_rows_total", "Positions run.", engine.rows);
  out.Counter("waybill:step_seconds_total", "Time in steps.", engine.step_seconds);
  out.Counter("waybill:device_seconds_total", "Of that, the device's.", engine.device_seconds);
  out.Counter("waybill:decode_steps_total", "Steps without prefill.", engine.decode_steps);
  out.Counter("waybill:decode_rows_total", "Positions run in those.", engine.decode_rows);
  out.Counter("waybill:decode_seconds_total", "Time in those.", engine.decode_seconds);
}

void AddRanks(Readings& out, const Engine& engine, const EngineStats& stats) {
  const auto add = [](prometheus::MetricFamily& family, Labels labels, int64_t value) {
    family.metric.emplace_back().label = std::move(labels);
    family.metric.back().counter.value = value;
  };
  const EngineInfo& info = engine.info();
  const ExchangeShape& exchange = info.shape.exchange;
  if (exchange.ranks > 1) {
    prometheus::MetricFamily& bytes = out.families.emplace_back(
        "waybill:exchange_bytes_total", "Sent to other ranks, replies included.",
        prometheus::MetricType::Counter);
    add(bytes, {{"hop", exchange.stages == 1 ? "all" : "rail"}}, stats.sent_bytes[0]);
    if (exchange.stages == 2) add(bytes, {{"hop", "node"}}, stats.sent_bytes[1]);
  }
  const std::vector<int64_t> counts = engine.ExpertTokens();
  if (counts.empty()) return;
  prometheus::MetricFamily& tokens =
      out.families.emplace_back("waybill:expert_tokens_total", "Positions run that chose it.",
                                prometheus::MetricType::Counter);
  for (int i = 0; i < std::ssize(counts); ++i) {
    add(tokens,
        {{"moe_layer", std::to_string(i / info.shape.experts)},
         {"expert", std::to_string(i % info.shape.experts)}},
        counts[i]);
  }
}

void AddTraces(Readings& out, const TraceWriterCounters& traces) {
  out.Gauge("waybill:traces_queued", "Traces on their way to the store.", traces.queued);
  out.Gauge("waybill:traces_queued_bytes", "Their size.", traces.queued_bytes);
  out.Counter("waybill:traces_stored_total", "Traces stored.", traces.stored);
  out.Counter("waybill:traces_failed_total", "Traces that could not be stored.", traces.failed);
  out.Counter("waybill:trace_batches_total", "Batches that those went in.", traces.batches);
  out.Counter("waybill:trace_retries_total", "Store operations repeated.", traces.retries);

  prometheus::MetricFamily& family =
      out.families.emplace_back("waybill:trace_latency_seconds", "From hand-over to outcome.",
                                prometheus::MetricType::Histogram);
  prometheus::ClientMetric::Histogram& latency = family.metric.emplace_back().histogram;
  latency.sample_count = traces.stored + traces.failed;
  latency.sample_sum = traces.seconds;
  for (size_t i = 0; i < traces.within.size(); ++i) {
    latency.bucket.push_back({traces.within[i], TraceWriterCounters::kSecondsBounds[i]});
  }
  latency.bucket.push_back({latency.sample_count, std::numeric_limits<double>::infinity()});
}

}  // namespace

struct Metrics::Observed {
  prometheus::Registry registry;
  prometheus::Histogram& queue_time = AddHistogram(
      registry, "fastdeploy:request_queue_time_seconds", "From submission to the first step.");
  prometheus::Histogram& time_to_first_token = AddHistogram(
      registry, "fastdeploy:time_to_first_token_seconds", "From arrival to the first token.");
  prometheus::Histogram& time_per_token = AddHistogram(
      registry, "fastdeploy:time_per_output_token_seconds", "A choice's mean time between tokens.");
  prometheus::Histogram& latency = AddHistogram(registry, "fastdeploy:e2e_request_latency_seconds",
                                                "From arrival to the end, storing included.");
  prometheus::Counter& successes = prometheus::BuildCounter()
                                       .Name("fastdeploy:request_success_total")
                                       .Help("Choices that ended with stop or length.")
                                       .Register(registry)
                                       .Add({});
};

Metrics::Metrics(std::string model_name)
    : model_name_(std::move(model_name)), observed_(std::make_unique<Observed>()) {}

Metrics::~Metrics() = default;

void Metrics::ObserveStart(double queue_time, double time_to_first_token) {
  observed_->queue_time.Observe(queue_time);
  observed_->time_to_first_token.Observe(time_to_first_token);
}

void Metrics::ObserveTimePerToken(double time) { observed_->time_per_token.Observe(time); }

void Metrics::ObserveSuccess(double latency) {
  observed_->latency.Observe(latency);
  observed_->successes.Increment();
}

std::string Metrics::Render(const Engine& engine, const TraceWriterCounters& traces) const {
  const EngineStats stats = engine.Stats();
  Readings readings{observed_->registry.Collect()};
  AddFastDeploy(readings, stats);
  AddVllm(readings, model_name_, engine.info(), stats);
  AddSteps(readings, stats);
  AddRanks(readings, engine, stats);
  AddTraces(readings, traces);
  return prometheus::TextSerializer().Serialize(readings.families);
}

}  // namespace waybill
