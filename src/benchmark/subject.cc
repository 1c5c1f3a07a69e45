#include "benchmark/subject.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/device_choice.h"
#include "engine/model_choice.h"

namespace waybill {
namespace {

std::unique_ptr<Device> MakeDeviceFor(const DecoderShape& shape, const EngineOptions& options,
                                      bool on_gpu) {
  std::unique_ptr<Device> device = MakeDevice(options, on_gpu, /*rank=*/0);
  device->CheckSupport(shape);
  return device;
}

}  // namespace

Subject::Subject(const EngineOptions& options, ModelConfig model)
    : config(std::move(model)),
      on_gpu(UsesGpu(options.device)),
      device(MakeDeviceFor(config.shape, options, on_gpu)),
      ceilings(*device, on_gpu, options, config) {}

std::vector<Figure> Subject::Describe() const {
  std::vector<Figure> figures = ceilings.figures();
  figures.emplace_back("model_type", config.model_type);
  figures.emplace_back("layers", config.shape.layers);
  figures.emplace_back("quantization", config.shape.quantization.name);
  figures.emplace_back("lm_head", config.int8_head ? "int8" : "bf16");
  figures.emplace_back("kv_cache_dtype", config.shape.fp8_cache ? "fp8" : "bf16");
  return figures;
}

Cost Subject::Floor(const Mlp& mlp, double rows) const {
  return ceilings.Of(mlp.gate_up.weights.shape, rows) + ceilings.Of(mlp.down.weights.shape, rows);
}

Cost Subject::Floor(const MoeBlock& block, double rows, double used) const {
  const double choices = rows * config.shape.top_k;
  return ceilings.Of(block.gate_up.shape, choices, used) +
         ceilings.Of(block.down.shape, choices, used);
}

double Subject::ExpertsUsed(std::span<const ExpertId> routes) const {
  const DecoderShape& shape = config.shape;
  if (shape.moe_layers == 0) return 0;
  std::vector<bool> used(Product(shape.moe_layers, shape.experts));
  for (size_t i = 0; i < routes.size(); ++i) {
    used[i / shape.top_k % shape.moe_layers * shape.experts + routes[i]] = true;
  }
  return static_cast<double>(std::count(used.begin(), used.end(), true)) / shape.moe_layers;
}

double Subject::ExpertsUsedIfUniform(int tokens) const {
  const double experts = config.shape.experts;
  return experts == 0 ? 0 : experts * (1 - std::pow(1 - config.shape.top_k / experts, tokens));
}

TokenId Subject::RandomToken(uint64_t key, int index) const {
  return static_cast<TokenId>(DeriveKey(key, index) % config.shape.vocabulary);
}

ModelConfig ReadBenchModel(const EngineOptions& options, bool with_draft) {
  ModelConfig config = ReadChosenModel(options, with_draft);
  if (config.shape.vision) {
    throw ConfigError(options.model.string() +
                      " is a vision model; name a text model, or use `bench serve`");
  }
  return config;
}

void SetLayers(ModelConfig& config, std::vector<bool> is_moe) {
  DecoderShape& shape = config.shape;
  const auto moe_layers = static_cast<int>(std::count(is_moe.begin(), is_moe.end(), true));
  if (moe_layers == 0 && shape.moe_layers > 0) {
    throw ConfigError("--layers leaves the model no layer with experts; raise it");
  }
  shape.layers = static_cast<int>(is_moe.size());
  shape.moe_layers = moe_layers;
  config.is_moe = std::move(is_moe);
}

}  // namespace waybill
