#include "cli/checkpoint_commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <ostream>

#include "base/errors.h"
#include "cuda/cuda_backend.h"
#include "engine/device_choice.h"
#include "engine/memory_plan.h"
#include "engine/model_choice.h"
#include "engine/ranks/joining.h"
#include "model/decoder.h"
#include "model/quantized_writer.h"
#include "quant/describe.h"

namespace waybill {
namespace {

std::string Size(size_t bytes) {
  const auto count = static_cast<double>(bytes);
  if (bytes < 1 << 20) return fmt::format("{:.1f} KiB", count / (1 << 10));
  if (bytes < 1 << 30) return fmt::format("{:.1f} MiB", count / (1 << 20));
  return fmt::format("{:.2f} GiB", count / (1 << 30));
}

std::string Row(std::string_view label, std::string_view text) {
  return fmt::format("  {:<20}{}\n", label, text);
}

std::string DescribeShape(const ModelConfig& config, const Sizing& sizing) {
  const DecoderShape& shape = config.shape;
  size_t parameters = 0;
  for (const Slot& slot : MakeTableOfShapes(sizing, config).slots) parameters += slot.elements();
  std::string text = "Model\n" + Row("family", config.model_type);
  text += Row("parameters", fmt::to_string(fmt::group_digits(parameters)));
  text +=
      Row("layers", fmt::format("{}, of which {} have experts{}", shape.layers, shape.moe_layers,
                                shape.draft_layers > 0 ? ", and one that drafts" : ""));
  text += Row("hidden size", fmt::to_string(shape.hidden));
  text += Row("attention", fmt::format("{} heads and {} KV heads of {}", shape.heads,
                                       shape.kv_heads, shape.head_dim));
  if (config.ffn_width > 0) text += Row("dense width", fmt::to_string(config.ffn_width));
  if (shape.moe_layers > 0) {
    text +=
        Row("experts", fmt::format("{} of {} for a token, and {} shared; each {} wide", shape.top_k,
                                   shape.group_experts(), config.shared_width / shape.expert_width,
                                   shape.expert_width));
  }
  if (shape.expert_groups() > 1) {
    text += Row("image experts", fmt::format("{} more; each {} wide", shape.group_experts(),
                                             shape.image_expert_width));
  }
  if (shape.vision) {
    text += Row("vision tower",
                fmt::format("{} layers, {} wide", config.tower_depth, shape.vision.width));
  }
  text += Row("vocabulary",
              fmt::format("{}{}", shape.vocabulary, config.tied_head ? ", with a tied head" : ""));
  return text + Row("context", fmt::to_string(config.context_length));
}

std::string DescribeScheme(const ModelConfig& config) {
  const DecoderShape& shape = config.shape;
  const Quantization& schemes = shape.quantization;
  std::string text = "Quantization\n" + Row("name", schemes.name);
  if (shape.moe_layers > 0) {
    text += Row("routed experts", Describe(schemes.experts));
    if (schemes.down_rotation > 0) text += Row("their down_proj", Describe(schemes.experts_down()));
  }
  text += Row("dense layers", Describe(schemes.dense));
  return config.int8_head ? text + Row("head", Describe(config.head_scheme())) : text;
}

// Of the rank that needs most.
std::string DescribeMemory(const EngineOptions& options, ModelConfig config, const Sizing& sizing,
                           bool on_gpu) {
  const ParallelOptions& parallel = options.parallel;
  const StepLimits limits =
      ChooseLimits(options, {.shape = config.shape, .context = config.context_length}, on_gpu);
  size_t weights = 0;
  size_t scratch = 0;
  for (int rank = 0; rank < (parallel.expert_parallel ? parallel.ranks : 1); ++rank) {
    PlaceExperts(options, on_gpu, rank, config.shape);
    weights = std::max(weights, WeightBytes(sizing, config));
    scratch = std::max(scratch, sizing.ScratchBytes(config.shape, limits));
  }
  const size_t page = sizing.PageBytes(config.shape);
  const size_t context = CeilDiv(limits.context, kPageTokens) * page;
  const std::string ranks =
      parallel.ranks == 1 ? "one rank" : fmt::format("each of {} ranks", parallel.ranks);
  return fmt::format("Memory of {}, with --device {}\n", ranks, on_gpu ? "cuda" : "cpu") +
         Row("weights", Size(weights)) +
         Row("a step", fmt::format("{} for {} tokens", Size(scratch), limits.rows)) +
         Row("cache", fmt::format("{} for one context of {}, at {} a token", Size(context),
                                  limits.context, Size(page / kPageTokens))) +
         Row("together", Size(weights + scratch + context));
}

}  // namespace

void Quantize(const EngineOptions& options, const QuantizeFlags& flags, std::ostream& out) {
  const std::unique_ptr<Device> device = MakeDevice(options, UsesGpu(options.device), /*rank=*/0);
  const uint64_t bytes = WriteQuantized({options.model, flags.output, options.quantization,
                                         options.quant_group_size, flags.shard_bytes},
                                        *device);
  out << fmt::format("Wrote {} of tensors to {}\n", Size(bytes), flags.output);
}

void Inspect(const EngineOptions& options, std::ostream& out) {
  CheckOptions(options);
  ModelConfig config = ReadChosenModel(options, options.speculation.uses_draft_layer());
  std::unique_ptr<Sizing> sizing;
  if (options.device != DeviceChoice::kCpu) sizing = cuda::MakeSizing();
  const bool on_gpu = sizing != nullptr;
  if (!on_gpu && options.device == DeviceChoice::kCuda) throw ConfigError(cuda::Probe().obstacle);
  if (!on_gpu) sizing = MakeDevice(options, /*on_gpu=*/false, /*rank=*/0);
  sizing->CheckSupport(config.shape);
  out << DescribeShape(config, *sizing) + DescribeScheme(config) +
             DescribeMemory(options, config, *sizing, on_gpu);
}

}  // namespace waybill
