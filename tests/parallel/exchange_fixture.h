#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <set>

#include "base/files.h"
#include "rank_rig.h"
#include "support/temporary_directory.h"

namespace waybill {

constexpr int kVocabulary = 211;
constexpr int kCapacity = 12;
constexpr Topology kTwoByTwo = {4, 2, 2, kCapacity};

struct Widths {
  int hidden = 136;  // Two groups, and no whole number of vectors.
  int experts = 13;
  int top_k = 4;
  int expert = 40;
  int layers = 2;
  int shared = 1;
};

// Each layer's experts are dealt out in an order of its own, and each rank copies some more.
inline Placement Shuffled(const DecoderShape& shape, int ranks, int copies) {
  Placement placement;
  for (int layer = 0; layer < shape.moe_layers + shape.draft_layers; ++layer) {
    std::vector<ExpertId> order(shape.experts);
    for (int i = 0; i < shape.experts; ++i) {
      order[i] = i;
      std::swap(order[i], order[DeriveKey(layer, i) % (i + 1)]);
    }
    LayerPlacement& held = placement.emplace_back(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      std::set<ExpertId> own;
      for (int i = rank; i < shape.experts; i += ranks) own.insert(order[i]);
      for (int i = 0; i < copies; ++i) own.insert(order[DeriveKey(rank, i) % shape.experts]);
      held[rank].assign(own.begin(), own.end());
    }
  }
  return placement;
}

// Full slabs; uneven rounds; one busy rank among idle ones; a single token.
inline std::vector<GroupStep> MixedSteps(const DecoderShape& shape, int ranks) {
  std::vector<GroupStep> steps(4);
  for (int rank = 0; rank < ranks; ++rank) {
    steps[0].push_back(PromptStep(shape, kCapacity, rank));
    steps[1].push_back(PromptStep(shape, (13 + 5 * rank) % 18, 10 + rank));
    steps[2].push_back(PromptStep(shape, rank == ranks - 1 ? 3 * kCapacity + 1 : 0, 20));
    steps[3].push_back(PromptStep(shape, rank == 0 ? 1 : 0, 30));
  }
  return steps;
}

inline GroupStep EvenStep(const DecoderShape& shape, int ranks, int rows) {
  GroupStep step;
  for (int rank = 0; rank < ranks; ++rank) step.push_back(PromptStep(shape, rows, rank));
  return step;
}

class ExchangeFixture : public BackendTest {
 protected:
  void Use(const Widths& widths, const MakePass& make_pass = WholeDecoder(),
           const Quantization& quantization = ParseQuantization("w4afp8"), bool draft = false) {
    WriteFile(folder() / "config.json",
              fmt::format(R"({{"model_type": "glm4_moe", "vocab_size": {}, "head_dim": 64,
                  "num_attention_heads": 1, "num_key_value_heads": 1, "first_k_dense_replace": 0,
                  "norm_topk_prob": false, "routed_scaling_factor": 2, "hidden_size": {},
                  "n_routed_experts": {}, "num_experts_per_tok": {}, "moe_intermediate_size": {},
                  "num_hidden_layers": {}, "n_shared_experts": {}}})",
                          kVocabulary, widths.hidden, widths.experts, widths.top_k, widths.expert,
                          widths.layers, widths.shared));
    config_ = ReadModelConfig(folder(), quantization, draft);
    make_pass_ = make_pass;
    alone_.reset();
  }

  GroupRun Run(const Spread& spread, const std::vector<GroupStep>& steps) {
    return RunGroup(backend(), config_, make_pass_, spread, steps);
  }

  // By default with MixedSteps().
  GroupRun ExpectAsOneRank(const Spread& spread, std::vector<GroupStep> steps = {}) {
    const auto [ranks, ranks_per_node, stages, capacity] = spread.topology;
    SCOPED_TRACE(fmt::format("{} ranks, {} a node, {} stages", ranks, ranks_per_node, stages));
    if (steps.empty()) steps = MixedSteps(shape(), ranks);
    GroupRun run = Run(spread, steps);
    EXPECT_THAT(run.errors, testing::Each(""));
    if (!alone_) alone_.emplace(backend(), config_, make_pass_);
    for (int rank = 0; rank < ranks; ++rank) {
      for (size_t i = 0; i < run.outcomes[rank].size(); ++i) {
        const Step& step = steps[i][rank];
        EXPECT_TRUE(step.tokens.empty() || run.outcomes[rank][i] == alone_->Run(step))
            << "rank " << rank << ", step " << i;
      }
    }
    return run;
  }

  ModelConfig& config() { return config_; }
  const DecoderShape& shape() const { return config_.shape; }
  const std::filesystem::path& folder() const { return folder_.path(); }

 private:
  TemporaryDirectory folder_;
  ModelConfig config_;
  MakePass make_pass_;
  std::optional<Rank> alone_;
};

}  // namespace waybill
