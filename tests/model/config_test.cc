#include "model/config.h"

#include <gtest/gtest.h>

#include "base/files.h"
#include "support/file_errors.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

// `keys` are further members of config.json.
ModelConfig Read(const std::string& type, const std::string& keys = "",
                 const std::string& generation = "") {
  const TemporaryDirectory folder;
  WriteFile(folder.path() / "config.json",
            R"({"model_type": ")" + type + (keys.empty() ? "\"" : "\", " + keys) + "}");
  if (!generation.empty()) WriteFile(folder.path() / "generation_config.json", generation);
  return ReadModelConfig(folder.path());
}

std::string Layers(const ModelConfig& config) {
  std::string layers;
  for (const bool is_moe : config.is_moe) layers += is_moe ? 'E' : '.';
  return layers;
}

// Vocabulary, hidden, layers, heads, KV heads, head size, RoPE pairs, FFN width, MoE layers,
// experts, top k, expert width, shared width and context.
std::vector<int> Sizes(const ModelConfig& config) {
  const DecoderShape& s = config.shape;
  return {s.vocabulary,
          s.hidden,
          s.layers,
          s.heads,
          s.kv_heads,
          s.head_dim,
          static_cast<int>(s.rope.frequencies.size()),
          config.ffn_width,
          s.moe_layers,
          s.experts,
          s.top_k,
          s.expert_width,
          config.shared_width,
          config.context_length};
}

TEST(ConfigTest, AbsentKeysTakeTheDefaultsOfTransformers) {
  EXPECT_EQ(Sizes(Read("ernie4_5_moe")),
            (std::vector{103424, 2560, 28, 20, 4, 128, 64, 12288, 27, 64, 6, 1536, 3072, 131072}));
  EXPECT_EQ(Sizes(Read("glm4_moe", R"("head_dim": 128)")),
            (std::vector{151552, 4096, 46, 96, 8, 128, 32, 10944, 45, 128, 8, 1408, 1408, 131072}));
  EXPECT_EQ(Sizes(Read("qwen3_moe")),
            (std::vector{151936, 2048, 24, 32, 4, 64, 32, 0, 24, 128, 8, 768, 0, 32768}));
  EXPECT_EQ(Sizes(Read("granitemoe")),
            (std::vector{32000, 4096, 32, 32, 32, 128, 64, 0, 32, 8, 2, 11008, 0, 2048}));
  EXPECT_EQ(Sizes(Read("llama")),
            (std::vector{32000, 4096, 32, 32, 32, 128, 64, 11008, 0, 0, 0, 0, 0, 2048}));
  EXPECT_EQ(Sizes(Read("qwen3", R"("hidden_size": 1024)")),
            (std::vector{151936, 1024, 32, 32, 32, 128, 64, 22016, 0, 0, 0, 0, 0, 32768}));
  EXPECT_TRUE(Read("ernie4_5_moe").tied_head);
  EXPECT_FALSE(Read("qwen3_moe").router.normalize);
  EXPECT_EQ(Read("granitemoe").shape.attention_scale, 1);
  EXPECT_EQ(Read("qwen3_moe").shape.attention_scale, 0.125f);
}

TEST(ConfigTest, NullKvHeadsMeansOneForEachHead) {
  EXPECT_EQ(
      Read("qwen3", R"("num_attention_heads": 6, "num_key_value_heads": null)").shape.kv_heads, 6);
}

TEST(ConfigTest, EachFamilyPlacesItsExpertsByItsOwnKeys) {
  const std::string eight = R"("num_hidden_layers": 8, "head_dim": 64, )";
  EXPECT_EQ(Layers(Read("ernie4_5_moe", eight + R"("moe_layer_start_index": 2,
                        "moe_layer_end_index": 5, "moe_layer_interval": 2)")),
            "...E.E..");
  EXPECT_EQ(Layers(Read("glm4_moe", eight + R"("first_k_dense_replace": 3)")), "...EEEEE");
  EXPECT_EQ(
      Layers(Read("qwen3_moe", eight + R"("decoder_sparse_step": 2, "mlp_only_layers": [3])")),
      ".E...E.E");
  EXPECT_EQ(Layers(Read("qwen3_moe", eight + R"("num_experts": 0)")), "........");
  EXPECT_EQ(Read("qwen3_moe", R"("num_local_experts": 12)").shape.experts, 12);
}

TEST(ConfigTest, GlmHasNoOutputBiasAndAScaledSigmoidRouter) {
  const ModelConfig config = Read("glm4_moe", R"("head_dim": 128, "attention_bias": true,
      "use_qk_norm": true, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5)");
  EXPECT_TRUE(config.qkv_bias && config.qk_norm && !config.out_bias);
  EXPECT_EQ(config.router.gate, Gate::kSigmoid);
  EXPECT_EQ(config.router.runs, 8);
  EXPECT_EQ(config.router.kept_runs, 4);
  EXPECT_EQ(config.router.scale, 2.5f);
}

TEST(ConfigTest, EndTokensAreTheUnionOfBothFiles) {
  EXPECT_EQ(Read("llama", R"("eos_token_id": 9)", R"({"eos_token_id": [9, 4, 32000]})").eos_tokens,
            (std::vector{4, 9}));
  EXPECT_EQ(Read("llama", "", R"({"eos_token_id": 7})").eos_tokens, std::vector{7});
  EXPECT_EQ(Read("llama").eos_tokens, std::vector{2});
  EXPECT_TRUE(Read("llama", R"("eos_token_id": null)").eos_tokens.empty());
  EXPECT_TRUE(Read("qwen3").eos_tokens.empty());
}

TEST(ConfigTest, SamplingDefaultsAreOnlyThoseThatTheFileSets) {
  const SamplingDefaults defaults =
      Read("llama", "", R"({"temperature": 0.6, "top_k": -1, "top_p": null,
                            "repetition_penalty": 1.1})")
          .sampling;
  EXPECT_EQ(defaults.temperature, 0.6f);
  EXPECT_EQ(defaults.top_k, 0);
  EXPECT_EQ(defaults.repetition_penalty, 1.1f);
  EXPECT_FALSE(defaults.top_p || defaults.min_p);
  EXPECT_TRUE(FailsNaming([] { Read("llama", "", R"({"top_p": 95})"); },
                          {"generation_config.json: top_p is 95"}));
  // Every request that took this default would be refused.
  EXPECT_TRUE(FailsNaming([] { Read("llama", "", R"({"repetition_penalty": 5000})"); },
                          {"generation_config.json: repetition_penalty is 5000"}));
}

ModelConfig ReadRope(const std::string& keys) {
  return Read("llama", R"("head_dim": 16, "max_position_embeddings": 40960, )" + keys);
}

// The expected values are inv_freq and attention_scaling of LlamaRotaryEmbedding.
void ExpectRope(const ModelConfig& config, const std::vector<float>& frequencies, float magnitude) {
  ASSERT_EQ(config.shape.rope.frequencies.size(), frequencies.size());
  for (size_t i = 0; i < frequencies.size(); ++i) {
    EXPECT_FLOAT_EQ(config.shape.rope.frequencies[i], frequencies[i]) << "pair " << i;
  }
  EXPECT_FLOAT_EQ(config.shape.rope.magnitude, magnitude);
}

TEST(RopeConfigTest, ReadsTheBaseInEitherLayout) {
  for (const char* keys :
       {R"("rope_theta": 500000, "rope_scaling": null)",
        R"("rope_parameters": {"rope_theta": 5e5, "rope_type": "default"})",
        R"("rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"type": "default"})"}) {
    ExpectRope(ReadRope(keys),
               {1, 0.193922758f, 0.0376060307f, 0.00729266508f, 0.00141421345f, 0.000274248188f,
                5.31829573e-05f, 1.03133852e-05f},
               1);
  }
  EXPECT_EQ(
      Read("glm4_moe", R"("head_dim": 128, "rope_parameters": {"partial_rotary_factor": 0.25})")
          .shape.rope.frequencies.size(),
      16);
}

TEST(RopeConfigTest, YarnMatchesTransformersAndExtendsTheContext) {
  const ModelConfig config = ReadRope(R"("rope_theta": 5e5, "rope_scaling":
      {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768})");
  ExpectRope(config,
             {1, 0.193922758f, 0.0376060307f, 0.00729266508f, 0.00106066011f, 0.000137124094f,
              1.32957393e-05f, 2.57834631e-06f},
             1.13862944f);
  EXPECT_EQ(config.context_length, 131072);
  ExpectRope(ReadRope(R"("rope_parameters": {"type": "yarn", "rope_theta": 5e5, "factor": 8,
                 "original_max_position_embeddings": 4096, "beta_fast": 16, "beta_slow": 2,
                 "truncate": false, "mscale": 1.0, "mscale_all_dim": 0.5})"),
             {1, 0.193922758f, 0.0376060307f, 0.00356859225f, 0.000176776681f, 3.42810235e-05f,
              6.64786967e-06f, 1.28917316e-06f},
             1.09417999f);
}

TEST(RopeConfigTest, Llama3MatchesTransformers) {
  ExpectRope(ReadRope(R"("rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8.0,
                 "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                 "original_max_position_embeddings": 8192})"),
             {1, 0.193922758f, 0.0376060307f, 0.00729266508f, 0.000524846022f, 3.42810235e-05f,
              6.64786967e-06f, 1.28917316e-06f},
             1);
}

TEST(ConfigTest, RefusesByName) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"glm4_moe_lite", "", R"(model_type is "glm4_moe_lite"; waybill serves ernie4_5_moe)"},
      {"ernie4_5_moe", R"("architectures": ["Ernie5ForCausalLM"])", "unpublished"},
      {"ernie5_5_moe", "", "ERNIE 5.5, another architecture"},
      {"qwen3_vl_moe", R"("vision_config": {"depth": 32})", "only ERNIE 4.5 VL"},
      {"ernie4_5_moe_vl", "", "vision_config is not set"},
      {"ernie4_5_moe_vl", R"("moe_num_experts": [64, 32])", "the same for text and for images"},
      {"ernie4_5_moe_vl", R"("moe_layer_end_index": [27, 20])", "moe_layer_end_index is a list"},
      {"ernie4_5_vl_moe", R"("vision_config": {"spatial_merge_size": 1})", "serves only 2"},
      {"ernie4_5_vl_moe", R"("vision_config": {"num_heads": 128})", "a multiple of 4"},
      {"ernie4_5_vl_moe", R"("vision_config": {"depth": 1}, "freq_allocation": 19)", "a sum of 64"},
      {"ernie4_5_moe", R"("use_bias": true)", "use_bias is true"},
      {"qwen3_moe", R"("quantization_config": {"quant_method": "fp8"})", "--quantization"},
      {"llama", R"("hidden_act": "gelu")", R"(hidden_act is "gelu")"},
      {"qwen3", R"("use_sliding_window": true)", "use_sliding_window is true"},
      {"qwen3", R"("layer_types": ["full_attention", "sliding_attention"])", "sliding_attention"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
      {"llama", R"("rope_parameters": {"rope_type": "llama3"})", "rope_parameters.factor is not"},
      {"llama", R"("head_dim": 63)", "head_dim is 63"},
      {"llama", R"("hidden_size": 16)", "hidden_size / num_attention_heads is 0"},
      {"llama", R"("num_key_value_heads": 5)", "must divide num_attention_heads (32)"},
      {"llama", R"("num_hidden_layers": 1e9)", "num_hidden_layers is 1000000000"},
      {"llama", R"("vocab_size": -1)", "vocab_size is -1"},
      {"qwen3_moe", R"("num_experts": 1025)", "num_experts is 1025"},
      {"qwen3_moe", R"("num_experts_per_tok": 17)", "num_experts_per_tok is 17"},
      {"ernie4_5_moe", R"("moe_num_experts": 4)", "cannot choose 6 of 4"},
      {"ernie4_5_moe", R"("moe_num_shared_experts": 2e9)", "moe_num_shared_experts is"},
      {"ernie4_5_moe", R"("moe_layer_interval": 0)", "moe_layer_interval is 0"},
      {"glm4_moe", R"("head_dim": 64, "n_group": 3)", "must divide the 128 experts"},
      {"glm4_moe", R"("head_dim": 64, "n_group": 32)", "cannot choose 8 of 4"},
  };
  for (const auto& [type, keys, message] : cases) {
    EXPECT_TRUE(FailsNaming([&] { Read(type, keys); }, {"config.json: ", message})) << keys;
  }
  const TemporaryDirectory empty;
  EXPECT_TRUE(FailsNaming([&] { ReadModelConfig(empty.path()); }, {"has no config.json"}));
}

}  // namespace
}  // namespace waybill
