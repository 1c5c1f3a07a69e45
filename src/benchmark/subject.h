// What `step` and `experts` have in common.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "benchmark/ceilings.h"
#include "engine/options.h"
#include "model/config.h"

namespace waybill {

// A model's shape on a measured device. It has no weights yet.
struct Subject {
  // Throws ConfigError if the device cannot run the shape.
  Subject(const EngineOptions& options, ModelConfig model);

  // For a report.
  std::vector<Figure> Describe() const;

  // The least time for an MLP, and for a layer's routed experts of which `used` have any token.
  Cost Floor(const Mlp& mlp, double rows) const;
  Cost Floor(const MoeBlock& block, double rows, double used) const;

  // The mean number of a layer's experts that these routes reach. 0 for a dense model.
  double ExpertsUsed(std::span<const ExpertId> routes) const;
  // What to expect if each token chose at random.
  double ExpertsUsedIfUniform(int tokens) const;

  // Drawn from the whole vocabulary, by `key` and `index` alone.
  TokenId RandomToken(uint64_t key, int index) const;

  ModelConfig config;
  bool on_gpu;
  std::unique_ptr<Device> device;
  Ceilings ceilings;
};

// The model that `options` name. Throws ConfigError or FileError.
ModelConfig ReadBenchModel(const EngineOptions& options, bool with_draft = false);

// Replaces the model's layers.
void SetLayers(ModelConfig& config, std::vector<bool> is_moe);

}  // namespace waybill
