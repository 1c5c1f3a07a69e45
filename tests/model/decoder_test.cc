#include "model/decoder.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "base/files.h"
#include "support/backends.h"
#include "support/file_errors.h"
#include "support/safetensors_writer.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

constexpr int kVocabulary = 40;
constexpr int kHidden = 24;
constexpr int kWidth = 10;
constexpr int kExperts = 3;
const std::string kLayer = "model.layers.0.";

FloatTensor Random(std::vector<int64_t> shape, uint64_t key) {
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), 1L, std::multiplies()));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = RandomValues{Mix64(key), 0, 0.5f}.At(i);
  }
  return {std::move(shape), std::move(values)};
}

// One MoE layer of ERNIE, as save_pretrained() names it.
FloatTensors PublishedErnie() {
  FloatTensors tensors;
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape) {
    tensors.emplace(name, Random(shape, tensors.size()));
  };
  add("model.embed_tokens.weight", {kVocabulary, kHidden});
  add("model.norm.weight", {kHidden});
  add(kLayer + "input_layernorm.weight", {kHidden});
  add(kLayer + "post_attention_layernorm.weight", {kHidden});
  add(kLayer + "self_attn.q_proj.weight", {32, kHidden});
  add(kLayer + "self_attn.k_proj.weight", {16, kHidden});
  add(kLayer + "self_attn.v_proj.weight", {16, kHidden});
  add(kLayer + "self_attn.o_proj.weight", {kHidden, 32});
  add(kLayer + "mlp.gate.weight", {kExperts, kHidden});
  add(kLayer + "mlp.moe_statics.e_score_correction_bias", {1, kExperts});
  for (int expert = 0; expert < kExperts; ++expert) {
    const std::string prefix = fmt::format("{}mlp.experts.{}.", kLayer, expert);
    add(prefix + "gate_proj.weight", {kWidth, kHidden});
    add(prefix + "up_proj.weight", {kWidth, kHidden});
    add(prefix + "down_proj.weight", {kHidden, kWidth});
  }
  return tensors;
}

// Its draft layer, likewise.
FloatTensors ErnieDraft() {
  FloatTensors tensors;
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape) {
    tensors.emplace("model.mtp_" + name + ".weight", Random(shape, 100 + tensors.size()));
  };
  add("emb_norm.0", {kHidden});
  add("hidden_norm.0", {kHidden});
  add("linear_proj.0", {kHidden, 2L * kHidden});
  add("block.0.input_layernorm", {kHidden});
  add("block.0.post_attention_layernorm", {kHidden});
  add("block.0.self_attn.q_proj", {32, kHidden});
  add("block.0.self_attn.k_proj", {16, kHidden});
  add("block.0.self_attn.v_proj", {16, kHidden});
  add("block.0.self_attn.o_proj", {kHidden, 32});
  add("block.0.mlp.gate_proj", {kWidth, kHidden});
  add("block.0.mlp.up_proj", {kWidth, kHidden});
  add("block.0.mlp.down_proj", {kHidden, kWidth});
  return tensors;
}

void Rename(FloatTensors& tensors, const std::string& from, const std::string& to) {
  tensors[to] = tensors.extract(from).mapped();
}

// Replaces each expert's tensors by one for all.
void Fuse(FloatTensors& tensors, const std::vector<std::string>& parts, const std::string& name,
          const std::vector<int64_t>& shape) {
  FloatTensor fused = {shape, {}};
  for (int expert = 0; expert < kExperts; ++expert) {
    for (const std::string& part : parts) {
      const auto one =
          tensors.extract(fmt::format("{}mlp.experts.{}.{}.weight", kLayer, expert, part));
      std::ranges::copy(one.mapped().values, std::back_inserter(fused.values));
    }
  }
  tensors[kLayer + name] = fused;
}

struct Outcome {
  std::vector<float> logits;
  std::vector<ExpertId> routes;
  std::vector<TokenId> greedy;
  std::vector<float> draft_logits;  // Of the second draft, if there is a draft layer.
};

class DecoderTest : public BackendTest {
 protected:
  ModelConfig Configure(const std::string& json, std::string_view quantization = "",
                        bool with_draft = false) {
    WriteFile(folder_.path() / "config.json", json);
    return ReadModelConfig(folder_.path(), ParseQuantization(quantization), with_draft);
  }

  ModelConfig TinyErnie(bool tied = true, bool with_draft = false,
                        std::string_view quantization = "") {
    return Configure(
        fmt::format(
            R"({{"model_type": "ernie4_5_moe", "vocab_size": {}, "hidden_size": {}, "head_dim": 16,
             "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
             "intermediate_size": {}, "moe_intermediate_size": {}, "moe_num_experts": {}, "moe_k": 2,
             "moe_num_shared_experts": 0, "moe_layer_start_index": 0,
             "tie_word_embeddings": {}}})",
            kVocabulary, kHidden, kWidth, kWidth, kExperts, tied),
        quantization, with_draft);
  }

  void Load(Decoder& decoder, const FloatTensors& tensors,
            const std::filesystem::path& draft_folder = {}) {
    WriteSafetensors(folder_.path() / "model.safetensors", tensors);
    decoder.Load(folder_.path(), draft_folder);
  }

  // Runs the sequence 0, 1, 2 and so on.
  Outcome Run(const ModelConfig& config, const Decoder& decoder, int rows = 20) {
    Step step = {.ranges = {{.count = rows}}};
    for (int row = 0; row < rows; ++row) {
      step.tokens.push_back(row);
      step.draws.push_back({.row = row});
      if (row % kPageTokens == 0) step.pages.push_back(row / kPageTokens);
    }
    if (config.shape.draft_layers > 0) {
      for (int row = 0; row < rows; ++row) step.successors.push_back({.token = row + 1});
      step.proposals = {{.first_draw = rows - 1}};
      step.drafts = 2;
    }
    const auto cache =
        device().Allocate(ArenaTag::kCache, step.pages.size() * device().PageBytes(config.shape));
    const auto executor = device().MakeExecutor(config.shape, {.rows = rows,
                                                               .ranges = 1,
                                                               .context = rows + step.drafts,
                                                               .draws = rows,
                                                               .drafts = step.drafts});
    executor->Bind(*cache, [&](Operations& operations) { decoder.Forward(operations); });
    const StepResult result = executor->Run(step);
    Outcome outcome = {.routes = {result.routes.begin(), result.routes.end()}};
    for (const DrawResult& draw : result.draws) outcome.greedy.push_back(draw.token);
    outcome.logits = executor->ReadLogits();
    if (step.drafts > 0) outcome.draft_logits = executor->ReadDraftLogits();
    return outcome;
  }

  std::vector<float> Logits(const FloatTensors& tensors, bool tied = true) {
    const ModelConfig config = TinyErnie(tied);
    Decoder decoder(device(), config);
    Load(decoder, tensors);
    return Run(config, decoder).logits;
  }

 private:
  TemporaryDirectory folder_;
};
INSTANTIATE_TEST_SUITE_P(, DecoderTest, EachBackend(), BackendName());

TEST_P(DecoderTest, EveryTensorReachesTheLogits) {
  const FloatTensors original = PublishedErnie();
  const std::vector<float> logits = Logits(original);
  for (const auto& [name, tensor] : original) {
    FloatTensors changed = original;
    for (float& value : changed[name].values) value = -value;
    EXPECT_NE(Logits(changed), logits) << name;
  }
}

TEST_P(DecoderTest, FusedTensorsLoadAsThePublishedOnesDoAndMtpIsLeftOut) {
  FloatTensors fused = PublishedErnie();
  Fuse(fused, {"gate_proj", "up_proj"}, "mlp.experts.gate_up_proj",
       {kExperts, 2L * kWidth, kHidden});
  Fuse(fused, {"down_proj"}, "mlp.experts.down_proj", {kExperts, kHidden, kWidth});
  Rename(fused, kLayer + "mlp.moe_statics.e_score_correction_bias",
         kLayer + "mlp.gate.moe_statics.e_score_correction_bias");
  fused["model.mtp_emb_norm.0.weight"] = Random({kHidden}, 99);
  EXPECT_EQ(Logits(fused), Logits(PublishedErnie()));
}

TEST_P(DecoderTest, ATiedHeadTakesNoMemoryAndMayBeStoredUnderEitherNameOrBoth) {
  const size_t table = device().PackedBytes({.part_outputs = {kVocabulary}, .inputs = kHidden});
  EXPECT_EQ(WeightBytes(device(), TinyErnie(false)) - WeightBytes(device(), TinyErnie(true)),
            RoundUp(table, kWeightAlignment));

  FloatTensors tensors = PublishedErnie();
  const std::vector<float> logits = Logits(tensors);
  tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
  EXPECT_EQ(Logits(tensors), logits);
  EXPECT_EQ(Logits(tensors, /*tied=*/false), logits);
  tensors["model.embed_tokens.weight"].values[5] += 1;
  EXPECT_TRUE(FailsNaming([&] { Logits(tensors); }, {"lm_head.weight", "tie_word_embeddings"}));
  tensors.erase("model.embed_tokens.weight");
  EXPECT_EQ(Logits(tensors), logits);
}

TEST_P(DecoderTest, AnInt8HeadMovesTheLogitsALittleAndNoRoute) {
  FloatTensors tensors = PublishedErnie();
  tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
  tensors.merge(ErnieDraft());
  const auto run = [&](bool tied, bool with_draft, bool int8_head) {
    ModelConfig config = TinyErnie(tied, with_draft, "w4a8");
    config.int8_head = int8_head;
    Decoder decoder(device(), config);
    Load(decoder, tensors);
    return Run(config, decoder);
  };
  const Outcome exact = run(/*tied=*/true, /*with_draft=*/true, /*int8_head=*/false);
  const Outcome quantized = run(/*tied=*/true, /*with_draft=*/true, /*int8_head=*/true);
  EXPECT_EQ(quantized.routes, exact.routes);
  EXPECT_EQ(quantized.draft_logits, exact.draft_logits);  // That head was w8a8 already.
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < exact.logits.size(); ++i) {
    error += std::pow(quantized.logits[i] - exact.logits[i], 2);
    norm += std::pow(exact.logits[i], 2);
  }
  // Each factor is off by a step of about 2.5 deviations / 127, over the root of 12: 0.8% in all.
  EXPECT_THAT(std::sqrt(error / norm), testing::AllOf(testing::Gt(0.004), testing::Lt(0.012)));
  EXPECT_EQ(run(/*tied=*/true, /*with_draft=*/false, /*int8_head=*/true).logits, quantized.logits);
  EXPECT_EQ(run(/*tied=*/false, /*with_draft=*/true, /*int8_head=*/true).logits, quantized.logits);
}

TEST_P(DecoderTest, AWrongNameOrShapeIsFoundBeforeAnyWeightIsWritten) {
  const ModelConfig config = TinyErnie();
  Decoder decoder(device(), config);
  decoder.Randomize();
  const std::vector<float> logits = Run(config, decoder).logits;

  const std::string last = kLayer + "mlp.experts.2.down_proj.weight";
  FloatTensors tensors = PublishedErnie();
  const auto load = [&] { Load(decoder, tensors); };
  tensors[last] = Random({kHidden, 11}, 0);
  EXPECT_TRUE(FailsNaming(load, {"model.safetensors", last, "[24, 11]", "implies [24, 10]"}));
  tensors[last] = Random({kWidth, kHidden}, 0);
  EXPECT_TRUE(FailsNaming(load, {last, "[10, 24]", "implies [24, 10]"}));
  tensors.erase(last);
  EXPECT_TRUE(FailsNaming(load, {"lacks the tensor " + last, "1 of 19"}));
  EXPECT_EQ(Run(config, decoder).logits, logits);
}

TEST_P(DecoderTest, AValueThatIsNotFiniteIsNamed) {
  for (const std::string& name : {kLayer + "mlp.experts.1.up_proj.weight", {"model.norm.weight"}}) {
    FloatTensors tensors = PublishedErnie();
    tensors[name].values.back() = std::numeric_limits<float>::infinity();
    EXPECT_TRUE(FailsNaming([&] { Logits(tensors); }, {"model.safetensors", name, "infinity"}));
  }
}

TEST_P(DecoderTest, ADraftLayerComesFromEitherFolderAndItsAbsentTensorsAreNamed) {
  const ModelConfig config = TinyErnie(/*tied=*/true, /*with_draft=*/true);
  Decoder together(device(), config);
  FloatTensors tensors = PublishedErnie();
  EXPECT_TRUE(FailsNaming([&] { Load(together, tensors); },
                          {"12 of the 12", "model.mtp_emb_norm.0.weight",
                           "model.mtp_block.0.mlp.down_proj.weight", "ngram"}));
  tensors.merge(ErnieDraft());
  Load(together, tensors);
  const Outcome outcome = Run(config, together);
  EXPECT_EQ(outcome.logits, Logits(tensors));

  const TemporaryDirectory other;
  FloatTensors draft = ErnieDraft();
  draft["model.norm.weight"] = Random({kHidden}, 98);
  tensors["model.mtp_emb_norm.0.weight"] = Random({kHidden}, 99);
  WriteSafetensors(other.path() / "model.safetensors", draft);
  Decoder apart(device(), config);
  Load(apart, tensors, other.path());
  EXPECT_EQ(Run(config, apart).draft_logits, outcome.draft_logits);

  draft.erase("model.mtp_linear_proj.0.weight");
  WriteSafetensors(other.path() / "model.safetensors", draft);
  EXPECT_TRUE(FailsNaming([&] { Load(apart, tensors, other.path()); },
                          {other.path().string(), "1 of the 12", "mtp_linear_proj.0.weight"}));
}

TEST_P(DecoderTest, AQuantizedDraftHeadFollowsTheTargetsTensor) {
  for (const bool tied : {true, false}) {
    const ModelConfig config = TinyErnie(tied, /*with_draft=*/true, "w4afp8");
    ArenaLayout layout;
    EXPECT_EQ(LayOutWeights(device(), config, layout).draft->head.weights.shape.scheme,
              config.shape.quantization.dense);
    FloatTensors tensors = PublishedErnie();
    tensors.merge(ErnieDraft());
    const std::string head = tied ? "model.embed_tokens.weight" : "lm_head.weight";
    tensors[head] = Random({kVocabulary, kHidden}, 99);
    const auto last_row = std::span(tensors[head].values).last(kHidden);
    Decoder decoder(device(), config);
    for (const float value : {0.0f, 0.01f, 0.0f}) {
      std::ranges::fill(last_row, value);
      Load(decoder, tensors);
      EXPECT_EQ(Run(config, decoder).draft_logits.back() == 0, value == 0) << head;
    }
  }
}

TEST_P(DecoderTest, OnlyErnieAndGlmHaveADraftLayer) {
  EXPECT_THAT([&] { Configure(R"({"model_type": "qwen3_moe"})", "", /*with_draft=*/true); },
              testing::ThrowsMessage<ConfigError>(testing::ContainsRegex("qwen3_moe.*ngram")));
}

double RootMeanSquare(const std::vector<float>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   values.size());
}

TEST_P(DecoderTest, ADummyDraftLayerLeavesTheTargetAsItIs) {
  const std::string sizes = R"("vocab_size": 512, "hidden_size": 256, "intermediate_size": 64,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "moe_intermediate_size": 64, "num_experts_per_tok": 2})";
  for (const std::string family : {R"({"model_type": "ernie4_5_moe", "moe_num_experts": 4, )",
                                   R"({"model_type": "glm4_moe", "n_routed_experts": 4, )"}) {
    SCOPED_TRACE(family);
    const auto run = [&](bool with_draft) {
      const ModelConfig config = Configure(family + sizes, "w4afp8", with_draft);
      Decoder decoder(device(), config);
      decoder.Randomize();
      return Run(config, decoder);
    };
    const Outcome with = run(true);
    const Outcome without = run(false);
    EXPECT_EQ(with.logits, without.logits);
    EXPECT_EQ(with.routes, without.routes);
    EXPECT_NEAR(RootMeanSquare(with.draft_logits), 1, 0.3);
  }
}

TEST_P(DecoderTest, DummyWeightsSpreadRoutesAndGiveVariedTokens) {
  const std::string sizes = R"("vocab_size": 512, "hidden_size": 256, "intermediate_size": 64,
      "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,
      "moe_intermediate_size": 64, "num_experts_per_tok": 4, "tie_word_embeddings": true})";
  for (const std::string family :
       {R"({"model_type": "ernie4_5_moe", "moe_num_experts": 32, )",
        R"({"model_type": "glm4_moe", "n_routed_experts": 32, "attention_bias": true, )",
        R"({"model_type": "granitemoe", "num_local_experts": 32, "embedding_multiplier": 12,
            "logits_scaling": 6, )"}) {
    SCOPED_TRACE(family);
    const ModelConfig config = Configure(family + sizes, "w4afp8");
    Decoder decoder(device(), config);
    decoder.Randomize();
    const Outcome outcome = Run(config, decoder, 256);

    std::vector<int> loads(Product(config.shape.moe_layers, 32));
    for (size_t i = 0; i < outcome.routes.size(); ++i) {
      ++loads[i / 4 % config.shape.moe_layers * 32 + outcome.routes[i]];
    }
    EXPECT_GE(std::ranges::min(loads), 8);  // An even share is 32.
    EXPECT_NEAR(RootMeanSquare(outcome.logits), 1, 0.2);
    int repeats = 0;
    for (TokenId token = 0; token < 256; ++token) repeats += outcome.greedy[token] == token ? 1 : 0;
    EXPECT_LT(repeats, 256 / 4);
    EXPECT_GT(std::set(outcome.greedy.begin(), outcome.greedy.end()).size(), 128);
  }
}

}  // namespace
}  // namespace waybill
