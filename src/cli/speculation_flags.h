#pragma once

#include <optional>
#include <string>

#include "engine/options.h"

namespace waybill {

// As given. FastDeploy and vLLM have the first, and SGLang the others.
struct SpeculationFlags {
  std::optional<std::string> config;
  std::optional<std::string> algorithm;
  std::optional<int> steps;
  std::optional<int> draft_tokens;  // With the sequence's own last token.
  std::optional<std::string> draft_model;
};

// Sets engine.speculation and engine.draft_model. `model` is the target's name, and the rest of
// `engine` must be settled. Throws ConfigError.
void ApplySpeculationFlags(const SpeculationFlags& flags, const std::optional<std::string>& model,
                           EngineOptions& engine);

}  // namespace waybill
