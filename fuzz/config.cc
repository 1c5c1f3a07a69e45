// Settings in JSON. Parts: config.json; generation_config.json; hf_quant_config.json;
// preprocessor_config.json; an expert placement. One part alone also goes to each flag of JSON.
#include "model/config.h"

#include <cmath>

#include "base/errors.h"
#include "cli/foreign_flags.h"
#include "cli/speculation_flags.h"
#include "harness.h"
#include "parallel/placement.h"
#include "replay/config.h"

namespace waybill::fuzz {
namespace {

void ReadFlags(std::string_view value) {
  Accepts<ConfigError>([&] { ParseQuantization(value); });
  Accepts<ConfigError>([&] { ParseReplayConfig(value); });
  Accepts<ConfigError>([&] { ParseGraphConfig(value); });
  EngineOptions engine;
  Accepts<ConfigError>([&] { ApplySpeculationFlags({std::string(value)}, "model", engine); });
}

void CheckConfig(const ModelConfig& config) {
  const DecoderShape& shape = config.shape;
  Require(shape.layers > 0 && std::ssize(config.is_moe) == shape.layers, "each layer has a kind");
  Require(shape.heads % shape.kv_heads == 0, "heads share K and V evenly");
  Require(shape.top_k <= shape.experts, "there are enough experts");
  Require(config.context_length >= 2, "the context holds a prompt and a token");
  Require(2 * std::ssize(shape.rope.frequencies) <= shape.head_dim, "RoPE stays within a head");
  for (const float value : shape.rope.frequencies) Require(std::isfinite(value), "RoPE is finite");
  Require(std::isfinite(shape.rope.magnitude), "RoPE's magnitude is finite");
}

}  // namespace

void Run(std::string_view input) {
  const auto [model, generation, quantization, processor, placement] = Parts<5>(input);
  if (model == input) ReadFlags(input);
  PutFile("config.json", model);
  PutFile("generation_config.json", generation);
  PutFile("hf_quant_config.json", quantization);
  PutFile("preprocessor_config.json", processor);
  ModelConfig config;
  const bool with_draft = input.size() % 4 == 0;
  if (!Accepts<FileError, ConfigError>(
          [&] { config = ReadModelConfig(Folder(), {}, with_draft); })) {
    return;
  }
  CheckConfig(config);
  if (placement.empty() || config.shape.moe_layers == 0) return;
  PutFile("placement.json", placement);
  Accepts<FileError, ConfigError>(
      [&] { PlanExchange(config.shape, Folder() / "placement.json", {2, 2}, /*rank=*/1); });
}

}  // namespace waybill::fuzz
