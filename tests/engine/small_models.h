// Configs for dummy weights. No width is a multiple of a tile, and most span several groups.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/files.h"
#include "base/hash.h"
#include "engine/options.h"
#include "scheduler/request.h"
#include "support/temporary_directory.h"

namespace waybill {

constexpr int kSmallVocabulary = 301;

constexpr std::string_view kSmallErnie = R"({
  "model_type": "ernie4_5_moe", "vocab_size": 301, "max_position_embeddings": 1024,
  "num_hidden_layers": 3, "hidden_size": 144, "intermediate_size": 152,
  "num_attention_heads": 3, "num_key_value_heads": 1, "moe_layer_start_index": 1,
  "moe_num_experts": 7, "moe_k": 3, "moe_intermediate_size": 136, "moe_num_shared_experts": 1})";

constexpr std::string_view kSmallGlm = R"({
  "model_type": "glm4_moe", "vocab_size": 301, "max_position_embeddings": 1024,
  "num_hidden_layers": 3, "hidden_size": 136, "intermediate_size": 72,
  "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128,
  "attention_bias": true, "use_qk_norm": true, "first_k_dense_replace": 1,
  "n_routed_experts": 12, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2,
  "moe_intermediate_size": 168, "n_shared_experts": 1, "routed_scaling_factor": 2.5})";

constexpr std::string_view kSmallErnieVl = R"({
  "model_type": "ernie4_5_moe_vl", "vocab_size": 301, "max_position_embeddings": 1024,
  "num_hidden_layers": 3, "hidden_size": 144, "intermediate_size": 152,
  "num_attention_heads": 3, "num_key_value_heads": 1, "freq_allocation": 6,
  "moe_num_experts": [8, 8], "moe_k": 3, "moe_intermediate_size": [136, 40],
  "moe_num_shared_experts": 1, "im_patch_id": 296, "image_start_token_id": 297,
  "image_end_token_id": 298, "video_start_token_id": 299, "video_end_token_id": 300,
  "vision_config": {"depth": 1, "embed_dim": 40, "num_heads": 2, "mlp_ratio": 2}})";

// Puts a seeded image, with its markers, in place of the prompt's tokens from `first` on.
inline void AddImage(Request& request, int first, int rows, int columns) {
  Bitmap bitmap = {rows * kCellSide, columns * kCellSide};
  bitmap.rgb.resize(Product(bitmap.height, bitmap.width, kChannels));
  for (size_t i = 0; i < bitmap.rgb.size(); ++i) bitmap.rgb[i] = RandomWord(first, i);
  request.images.emplace_back(std::move(bitmap));
  request.prompt[first] = 297;
  *std::fill_n(request.prompt.begin() + first + 1, rows * columns, 296) = 298;
}

// A folder that holds only config.json.
class DummyModel {
 public:
  explicit DummyModel(std::string_view config) {
    WriteFile(folder_.path() / "config.json", config);
  }

  EngineOptions options() const {
    return {.model = folder_.path(),
            .device = DeviceChoice::kCpu,
            .dummy_weights = true,
            .threads = 1,
            .record_routes = true};
  }

 private:
  TemporaryDirectory folder_;
};

// Prompts of one `theme` begin alike.
inline Request SmallRequest(int prompt_size, int max_tokens, int theme = 0) {
  Request request{.stop = {.max_tokens = max_tokens, .ignore_eos = true}, .trace = true};
  for (int i = 0; i < prompt_size; ++i) {
    request.prompt.push_back(static_cast<TokenId>(DeriveKey(theme, i) % kSmallVocabulary));
  }
  return request;
}

}  // namespace waybill
