// From options to a running engine. Whatever can be refused is refused before a weight is read.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "engine/device_choice.h"
#include "engine/engine.h"
#include "engine/loaded_model.h"
#include "engine/local_engine.h"
#include "engine/memory_plan.h"
#include "engine/model_choice.h"
#include "engine/ranks/joining.h"
#include "engine/ranks/ranks.h"
#include "model/config.h"
#include "model/decoder.h"
#include "text/tokenizer.h"
#include "text/tokenizer_files.h"

namespace waybill {
namespace {

void CheckRecording(const EngineOptions& options, const ModelConfig& config) {
  if (!options.record_routes || config.shape.moe_layers > 0) return;
  throw ConfigError(fmt::format(
      "{} is a dense {} model, so it has no routes to record; leave out --routing-replay-config "
      "and --enable-return-routed-experts",
      options.model.string(), config.model_type));
}

std::shared_ptr<const Tokenizer> LoadTokenizer(const std::filesystem::path& folder) {
  if (FindTokenizerFile(folder) != TokenizerFile::kNone) return std::make_shared<Tokenizer>(folder);
  spdlog::warn("{} has no tokenizer.json or tokenizer.model, so only token ids can be served",
               folder.string());
  return nullptr;
}

std::vector<TokenId> EosTokens(const ModelConfig& config, const Tokenizer* tokenizer) {
  std::vector<TokenId> tokens = config.eos_tokens;
  const std::optional<TokenId> own = tokenizer ? tokenizer->eos_token() : std::nullopt;
  if (own && *own < config.shape.vocabulary && !std::ranges::binary_search(tokens, *own)) {
    tokens.push_back(*own);
  }
  return tokens;
}

SamplingParams ToParams(const SamplingDefaults& defaults) {
  const SamplingParams neutral;
  return {.temperature = defaults.temperature.value_or(neutral.temperature),
          .top_k = defaults.top_k.value_or(neutral.top_k),
          .top_p = defaults.top_p.value_or(neutral.top_p),
          .min_p = defaults.min_p.value_or(neutral.min_p),
          .repetition_penalty = defaults.repetition_penalty.value_or(neutral.repetition_penalty)};
}

EngineInfo Describe(const EngineOptions& options, const ModelConfig& config, const Device& device,
                    const MemoryPlan& plan) {
  EngineInfo info{.options = options,
                  .model_type = config.model_type,
                  .device = device.name(),
                  .shape = config.shape,
                  .sampling_defaults = ToParams(config.sampling),
                  .tokenizer = LoadTokenizer(options.model),
                  .max_model_len = plan.limits.context,
                  .max_num_seqs = plan.limits.ranges,
                  .max_num_batched_tokens = plan.limits.rows,
                  .max_total_tokens = int64_t{plan.pages} * kPageTokens};
  info.eos_tokens = EosTokens(config, info.tokenizer.get());
  if (config.shared_width > 0) {
    info.shared_experts = CeilDiv(config.shared_width, config.shape.expert_width);
  }
  for (int layer = 0; layer < config.shape.layers; ++layer) {
    if (config.is_moe[layer]) info.moe_layers.push_back(layer);
  }
  return info;
}

void LogPlan(const EngineInfo& info, const ModelNeeds& needs) {
  spdlog::info(
      "{} in {} ({} MiB) on {}: a cache of {} tokens, a context of {}, {} sequences and {} tokens "
      "a step",
      info.model_type, info.shape.quantization.name, CeilDiv(needs.weight_bytes, 1 << 20),
      info.device, info.max_total_tokens, info.max_model_len, info.max_num_seqs,
      info.max_num_batched_tokens);
  if (!info.options.max_model_len && info.max_model_len < needs.context) {
    spdlog::warn("the context is cut from {} to {} tokens to fit the cache; see --max-total-tokens",
                 needs.context, info.max_model_len);
  }
}

std::unique_ptr<Engine> Assemble(const EngineOptions& options, const std::shared_ptr<Group>& group,
                                 Transport* transport) {
  CheckOptions(options);
  ModelConfig config = ReadChosenModel(options, options.speculation.uses_draft_layer());
  CheckRecording(options, config);
  const bool on_gpu = UsesGpu(options.device);
  AgreeOnModel(*group, options, on_gpu, config);
  std::unique_ptr<Device> device = MakeDevice(options, on_gpu, group->rank());
  device->CheckSupport(config.shape);
  const ModelNeeds needs{.shape = config.shape,
                         .context = config.context_length,
                         .weight_bytes = WeightBytes(*device, config)};
  MemoryPlan plan = PlanMemory(options, needs, *device, on_gpu);
  AgreeOnPlan(*group, plan);
  EngineInfo info = Describe(options, config, *device, plan);
  info.on_gpu = on_gpu;
  info.rank = group->rank();
  LogPlan(info, needs);

  auto model =
      std::make_unique<LoadedModel>(std::move(device), config, plan, options, group, transport);
  return MakeLocalEngine(std::move(info), plan.limits, std::move(model), group);
}

}  // namespace

std::unique_ptr<Engine> MakeRankEngine(const EngineOptions& options,
                                       const std::shared_ptr<Group>& group, Transport* transport) {
  try {
    return Assemble(options, group, transport);
  } catch (const std::exception& error) {
    group->Fail(error.what());
    throw;
  }
}

std::unique_ptr<Engine> MakeEngine(const EngineOptions& options) {
  return MakeRankEngine(options, std::make_shared<Group>());
}

}  // namespace waybill
