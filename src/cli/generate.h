#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>

#include "device/sampling.h"
#include "engine/options.h"

namespace waybill {

struct GenerateOptions {
  std::string prompt;
  bool raw = false;  // The prompt is the whole text, not a user's message.
  std::string system;
  std::string chat_template;  // As ChatTemplate::Load() takes it.

  // What is left empty comes from generation_config.json.
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::optional<uint64_t> seed;
  int max_tokens = 1024;
  bool ignore_eos = false;

  LogprobMode logprobs_mode = LogprobMode::kRaw;
  bool show_experts = false;
  bool json = false;
};

// Loads the model and writes its answer to `out`: the text as it comes, or one line of JSON at the
// end. Throws Error.
void Generate(const GenerateOptions& options, EngineOptions engine_options, std::ostream& out);

}  // namespace waybill
