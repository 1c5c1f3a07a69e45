#include "engine/ranks/joining.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/files.h"
#include "base/wire.h"
#include "parallel/placement.h"
#include "parallel/ucx_transport.h"

namespace waybill {
namespace {

std::string Text(bool flag) { return flag ? "on" : "off"; }
std::string Text(int number) { return std::to_string(number); }
std::string Text(const std::optional<int>& number) { return number ? Text(*number) : "unset"; }
std::string Hash(uint64_t hash) { return fmt::format("{:016x}", hash); }

Topology TopologyOf(const ParallelOptions& options) {
  return {.ranks = options.ranks,
          .ranks_per_node = options.ranks_per_node.value_or(options.ranks),
          .stages = options.two_stage ? 2 : 1,
          .capacity = options.max_dispatch_tokens};
}

// Whatever has a say in a result's bits, or in the size of what ranks send each other.
std::vector<RankSetting> SettingsOf(const EngineOptions& options, bool on_gpu,
                                    const DecoderShape& shape) {
  const ParallelOptions& parallel = options.parallel;
  const Quantization& quantization = shape.quantization;
  const std::hash<std::string> hash;
  return {
      {"--device", on_gpu ? "cuda" : "cpu"},
      {"the hash of config.json", Hash(hash(ReadTextFile(options.model / "config.json")))},
      {"--load-format", options.dummy_weights ? "dummy" : "auto"},
      {"--quantization", quantization.name},
      {"the hash of --quantization and --quant-group-size",
       Hash(hash(wire::Encode(quantization.experts) + wire::Encode(quantization.dense)))},
      {"--enable-expert-parallel", Text(parallel.expert_parallel)},
      {"--use-internode-ll-two-stage", Text(parallel.two_stage)},
      {"--ranks-per-node", Text(TopologyOf(parallel).ranks_per_node)},
      {"--max-dispatch-tokens", Text(parallel.max_dispatch_tokens)},
      {"--speculative-config's num_speculative_tokens", Text(options.speculation.drafts)},
      {"--speculative-config's num_model_steps", Text(options.speculation.model_drafts)},
      {"--speculative-config's adaptive", Text(options.speculation.adaptive)},
      {"--max-model-len", Text(options.max_model_len)},
      {"--max-num-seqs", Text(options.max_num_seqs)},
      {"--max-num-batched-tokens", Text(options.max_num_batched_tokens)},
      {"--max-logprobs", Text(options.max_logprobs)},
      {"--max-queued-requests", Text(options.max_queued_requests)},
      {"--kv-cache-dtype", options.fp8_cache ? "fp8" : "bf16"},
      {"--lm-head-quantization", options.int8_head ? "int8" : "none"},
      {"--enforce-eager", Text(!options.graphs)},
      {"routing replay", Text(options.record_routes)},
      {"--routing-replay-config's debug_mode", Text(options.record_positions)},
      // Last, since flags above have a say in it too.
      {"the hash of --expert-placement", Hash(HashExchange(shape.exchange))},
  };
}

}  // namespace

void PlaceExperts(const EngineOptions& options, bool on_gpu, int rank, DecoderShape& shape) {
  const ParallelOptions& parallel = options.parallel;
  if (parallel.ranks == 1 || !parallel.expert_parallel) return;
  shape.exchange = PlanExchange(shape, parallel.expert_placement, TopologyOf(parallel), rank);
  // No step fills more, even when a graph pads it.
  const auto most_rows = static_cast<int>(std::bit_ceil<unsigned>(StepRows(options, on_gpu)));
  shape.exchange.capacity = std::min(shape.exchange.capacity, most_rows);
}

void AgreeOnModel(Group& group, const EngineOptions& options, bool on_gpu, ModelConfig& config) {
  const ParallelOptions& parallel = options.parallel;
  if (parallel.ranks != group.ranks()) {
    throw ConfigError(fmt::format("--data-parallel-size is {}, but the engine has {} ranks",
                                  parallel.ranks, group.ranks()));
  }
  if (parallel.ranks == 1) return;
  PlaceExperts(options, on_gpu, group.rank(), config.shape);
  group.Agree(SettingsOf(options, on_gpu, config.shape));
}

void AgreeOnPlan(Group& group, MemoryPlan& plan) {
  for (const std::string& pages : group.Gather(wire::Encode(plan.pages))) {
    plan.pages = std::min(plan.pages, wire::Decode<int>(pages));
  }
  plan.limits.context = std::min(plan.limits.context, plan.pages * kPageTokens);
}

Link OpenLink(Group& group, const ParallelOptions& options, Device& device,
              std::unique_ptr<Transport>& transport) {
  std::string address = group.Gather(group.rank() == 0 ? device.MakeLinkAddress() : "")[0];
  if (!address.empty()) return {.address = std::move(address)};
  std::unique_ptr<UcxTransport> ucx = MakeUcxTransport(options.loopback_only);
  ucx->Connect(group.rank(), group.Gather(ucx->address()));
  transport = std::move(ucx);
  return {.transport = transport.get()};
}

}  // namespace waybill
