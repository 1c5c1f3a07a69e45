#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "closeness.h"
#include "device/device.h"
#include "plain.h"
#include "test_weights.h"

namespace waybill {

// Two layers with one head and no FFN. No multiplier is 1.
DecoderShape SmallShape(int hidden, const Quantization& quantization = {});
DecoderShape WithHeads(DecoderShape shape, int heads, int kv_heads, int head_dim, int rope_pairs);
DecoderShape WithExperts(DecoderShape shape, int experts, int top_k, int width, int shared_width);

// A decoder of an embedding, the half-layers that a test binds, and a head.
class Rig {
 public:
  static constexpr int kPages = 96;
  static constexpr TokenId kZeroToken = 0;  // Its embedding is all zeros.

  Rig(Device& device, const DecoderShape& shape);

  const DecoderShape& shape() const { return shape_; }
  TestWeights& weights() { return weights_; }
  const PlainFormulas& plain() const { return plain_; }
  const Matrix& embedding() const { return embedding_; }
  Executor& executor() { return *executor_; }  // After Bind().

  // Makes the token's residual overflow, and all that is computed from it NaN.
  void Poison(TokenId token);
  // The residual that the token starts with, by the plain formula.
  Row Input(TokenId token) const { return plain_.Embed(embedding_, token); }
  Rows Inputs(std::span<const TokenId> tokens) const;
  // The formula of every token's input.
  Rows ForEachToken(const std::function<Row(const Row&)>& formula) const;

  // Both have the shape's widths and schemes, and are the last of its layers.
  AttentionBlock MakeAttention(bool qk_norm, bool biased);
  MoeBlock MakeMoe(const Router& rules, int shared_width);

  // Without a head, the embedding serves as one.
  void Bind(const Pass& half_layers, HeadBlock head = {});

  // Each runs the step, and gives one of its results for every row or draw.
  Rows Residuals(const Step& step);
  Rows Additions(const Step& step);  // To the embedding.
  Rows Routes(const Step& step, int moe_layer);
  Rows Logits(const Step& step);

 private:
  Device& device_;
  DecoderShape shape_;
  TestWeights weights_;
  PlainFormulas plain_;
  Matrix embedding_;
  std::unique_ptr<Arena> cache_;
  std::unique_ptr<Executor> executor_;
};

// Route, RunExperts and Combine.
void RunMoe(Operations& operations, const MoeBlock& block);

std::vector<TokenId> RandomTokens(int count, int vocabulary, int seed);

// The tokens as new sequences of up to 500, with no draws.
Step PrefillStep(std::vector<TokenId> tokens);

// For an operation whose result depends on a row's token alone. `expected` holds it for each token,
// and `observe` runs a step. Every row of steps of many sizes must be close to that, and have the
// very bits that its token had before.
void CheckAtEachRowCount(const std::function<Rows(Step)>& observe, const Rows& expected,
                         const Tolerance& tolerance, const std::string& context,
                         Mismatches& mismatches);

}  // namespace waybill
