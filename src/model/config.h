#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "device/blocks.h"
#include "quant/scheme.h"

namespace waybill {

// What generation_config.json suggests for the fields that a request leaves out.
struct SamplingDefaults {
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 is off.
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

// The multi-token-prediction layer, if the shape has one. A state is the residual that the layer
// takes with a token: the target's for the first draft, and its own for each further one.
struct DraftConfig {
  bool is_moe = false;
  bool normed_target_state = true;  // Taken after the norm that precedes the head.
  bool normed_own_state = true;     // Likewise.
};

// What a checkpoint's JSON files say about the model, checked, and in the same terms for every
// family.
struct ModelConfig {
  std::string model_type;
  DecoderShape shape;
  int context_length = 0;
  std::vector<TokenId> eos_tokens;  // Rising, and in the vocabulary. The tokenizer may add one.
  SamplingDefaults sampling;

  std::vector<bool> is_moe;  // For each layer.
  int ffn_width = 0;         // Of the other layers.
  int shared_width = 0;      // Of a layer's shared experts together; 0 if there are none.
  Router router;             // Without weights.
  bool router_bias = false;
  bool tied_head = false;
  bool int8_head = false;  // The user's choice, not the checkpoint's.
  bool qk_norm = false;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  DraftConfig draft;
  int tower_depth = 0;

  Scheme head_scheme() const { return int8_head ? ParseQuantization("w8a8").dense : Scheme{}; }
};

// Reads config.json and, if the folder has one, generation_config.json. Throws FileError.
// A quantized checkpoint's own schemes take the place of `quantization`.
// `with_draft` adds the multi-token-prediction layer (shape.draft_layers), and throws ConfigError
// if the family has none.
ModelConfig ReadModelConfig(const std::filesystem::path& folder,
                            const Quantization& quantization = {}, bool with_draft = false);

}  // namespace waybill
