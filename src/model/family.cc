#include "model/family.h"

#include <algorithm>
#include <array>

namespace waybill {
namespace {

constexpr Setting<bool> kAttentionBias = {false, "attention_bias"};

constexpr Family kErnie45Moe = {
    .model_type = "ernie4_5_moe",
    .defaults = {.vocabulary = 103'424,
                 .hidden = 2560,
                 .ffn_width = 12'288,
                 .layers = 28,
                 .heads = 20,
                 .kv_heads = 4,
                 .context_length = 131'072,
                 .norm_epsilon = 1e-5,
                 .rope_theta = 500'000,
                 .tied_head = true,
                 .eos = 2},
    .removed_layers_key = "remove_tail_layer",
    .interleaved_rope = true,
    .head_bias = {false, "use_bias"},
    .moe = {.experts = {64, "moe_num_experts", "num_experts", "n_routed_experts"},
            .top_k = {6, "moe_k", "num_experts_per_tok"},
            .expert_width = {1536, "moe_intermediate_size"},
            .shared_experts = {2, "moe_num_shared_experts", "n_shared_experts"},
            .first_layer = {1, "moe_layer_start_index"},
            .last_layer = {-1, "moe_layer_end_index"},
            .interval = {1, "moe_layer_interval"},
            .biased = {true, "moe_use_aux_free"},
            .least_sum = {1e-12, "moe_norm_min"}},
    .moe_tensors = {.router_bias = {"mlp.moe_statics.e_score_correction_bias",
                                    "mlp.gate.moe_statics.e_score_correction_bias"}},
    .draft = DraftFamily{.prefix = "model.mtp_",
                         .embedding_norm = "emb_norm.0.weight",
                         .hidden_norm = "hidden_norm.0.weight",
                         .projection = "linear_proj.0.weight",
                         .layer = "block.0."},
};

// Baidu's config.json and that of `transformers` have different types.
constexpr Family Ernie45Vl(std::string_view model_type) {
  Family family = kErnie45Moe;
  family.model_type = model_type;
  family.moe.layer_types_key = "mlp_layer_types";
  family.draft = std::optional<DraftFamily>();
  family.moe_tensors = {.router = {"mlp.gate.weight", "mlp.text_moe.gate.weight"},
                        .router_bias = {"mlp.moe_statics.e_score_correction_bias",
                                        "mlp.text_moe.gate.moe_statics.e_score_correction_bias"},
                        .fused_gate_up = {"mlp.text_moe.experts.gate_up_proj"},
                        .fused_down = {"mlp.text_moe.experts.down_proj"},
                        .transposed_router = true};
  family.image_moe_tensors = std::optional(MoeTensors{
      .router = {"mlp.gate.weight_1", "mlp.vision_moe.gate.weight"},
      .router_bias = {.in_memory = "mlp.vision_moe.gate.moe_statics.e_score_correction_bias"},
      .fused_gate_up = {"mlp.vision_moe.experts.gate_up_proj"},
      .fused_down = {"mlp.vision_moe.experts.down_proj"},
      .transposed_router = true});
  return family;
}

constexpr Family kGlm4Moe = {
    .model_type = "glm4_moe",
    .defaults = {.vocabulary = 151'552,
                 .hidden = 4096,
                 .ffn_width = 10'944,
                 .layers = 46,
                 .heads = 96,
                 .kv_heads = 8,
                 .context_length = 131'072,
                 .norm_epsilon = 1e-5},
    .rotary_fraction = {0.5, "partial_rotary_factor"},
    .qk_norm = {false, "use_qk_norm"},
    .qkv_bias = kAttentionBias,
    .moe = {.experts = {128, "n_routed_experts", "num_local_experts"},
            .top_k = {8, "num_experts_per_tok"},
            .expert_width = {1408, "moe_intermediate_size"},
            .shared_experts = {1, "n_shared_experts"},
            .first_layer = {1, "first_k_dense_replace"},
            .gate = Gate::kSigmoid,
            .runs = {1, "n_group"},
            .kept_runs = {1, "topk_group"},
            .normalize = {true, "norm_topk_prob"},
            .scale = {1, "routed_scaling_factor"}},
    .moe_tensors = {.router_bias = {"mlp.gate.e_score_correction_bias"}},
    .draft = DraftFamily{.config = {.is_moe = true},
                         .embedding_norm = "enorm.weight",
                         .hidden_norm = "hnorm.weight",
                         .projection = "eh_proj.weight",
                         .head_norm = "shared_head.norm.weight"},
};

constexpr Family kQwen3Moe = {
    .model_type = "qwen3_moe",
    .defaults = {.vocabulary = 151'936,
                 .hidden = 2048,
                 .ffn_width = 6144,
                 .layers = 24,
                 .heads = 32,
                 .kv_heads = 4,
                 .context_length = 32'768,
                 .norm_epsilon = 1e-6},
    .qk_norm = {true},
    .qkv_bias = kAttentionBias,
    .out_bias = kAttentionBias,
    .moe = {.experts = {128, "num_local_experts", "num_experts"},
            .top_k = {8, "num_experts_per_tok"},
            .expert_width = {768, "moe_intermediate_size"},
            .interval = {1, "decoder_sparse_step"},
            .dense_layers_key = "mlp_only_layers",
            .normalize = {false, "norm_topk_prob"}},
};

constexpr CommonDefaults kLlamaDefaults = {.vocabulary = 32'000,
                                           .hidden = 4096,
                                           .ffn_width = 11'008,
                                           .layers = 32,
                                           .heads = 32,
                                           .context_length = 2048,
                                           .norm_epsilon = 1e-6,
                                           .eos = 2};

constexpr Family kGraniteMoe = {
    .model_type = "granitemoe",
    .defaults = kLlamaDefaults,
    .qkv_bias = kAttentionBias,
    .out_bias = kAttentionBias,
    .embedding_scale = {1, "embedding_multiplier"},
    .attention_scale = {1, "attention_multiplier"},
    .residual_scale = {1, "residual_multiplier"},
    .logit_divisor = {1, "logits_scaling"},
    .moe = {.experts = {8, "num_local_experts"},
            .top_k = {2, "num_experts_per_tok"},
            .expert_width = {kLlamaDefaults.ffn_width, "intermediate_size"}},
    .moe_tensors = {.router = {"block_sparse_moe.router.layer.weight",
                               "block_sparse_moe.router.weight"},
                    .each_expert = "",
                    .fused_gate_up = {"block_sparse_moe.input_linear.weight",
                                      "block_sparse_moe.experts.gate_up_proj"},
                    .fused_down = {"block_sparse_moe.output_linear.weight",
                                   "block_sparse_moe.experts.down_proj"}},
};

constexpr Family kLlama = {
    .model_type = "llama",
    .defaults = kLlamaDefaults,
    .qkv_bias = kAttentionBias,
    .out_bias = kAttentionBias,
    .mlp_bias = {false, "mlp_bias"},
};

constexpr Family kQwen3 = {
    .model_type = "qwen3",
    .defaults = {.vocabulary = 151'936,
                 .hidden = 4096,
                 .ffn_width = 22'016,
                 .layers = 32,
                 .heads = 32,
                 .kv_heads = 32,
                 .head_dim = 128,
                 .context_length = 32'768,
                 .norm_epsilon = 1e-6},
    .qk_norm = {true},
    .qkv_bias = kAttentionBias,
    .out_bias = kAttentionBias,
};

constexpr std::array kFamilies = {kErnie45Moe,
                                  Ernie45Vl("ernie4_5_moe_vl"),
                                  Ernie45Vl("ernie4_5_vl_moe"),
                                  kGlm4Moe,
                                  kQwen3Moe,
                                  kGraniteMoe,
                                  kLlama,
                                  kQwen3};

}  // namespace

std::span<const Family> Families() { return kFamilies; }

const Family* FindFamily(std::string_view model_type) {
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  return family == kFamilies.end() ? nullptr : family;
}

}  // namespace waybill
