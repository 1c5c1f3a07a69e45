#include "rig.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/hash.h"

namespace waybill {
namespace {

constexpr StepLimits kLimits = {.rows = 1280, .ranges = 80, .context = 1024, .draws = 1280};

// A GPU picks its tiles by the number of rows.
constexpr std::array kRowCounts = {1, 7, 70, 300, 1150};

}  // namespace

DecoderShape SmallShape(int hidden, const Quantization& quantization) {
  return {.vocabulary = 61,
          .hidden = hidden,
          .layers = 2,
          .heads = 1,
          .kv_heads = 1,
          .head_dim = 64,
          .rope = {std::vector<float>(32, 1.0f)},
          .norm_epsilon = 0.05f,  // Large enough to matter.
          .embedding_scale = 1.5f,
          .residual_scale = 0.7f,
          .logit_divisor = 3,
          .quantization = quantization};
}

DecoderShape WithHeads(DecoderShape shape, int heads, int kv_heads, int head_dim, int rope_pairs) {
  shape.heads = heads;
  shape.kv_heads = kv_heads;
  shape.head_dim = head_dim;
  shape.attention_scale = 0.8f / std::sqrt(static_cast<float>(head_dim));
  shape.rope.frequencies.resize(rope_pairs);
  for (int i = 0; i < rope_pairs; ++i)
    shape.rope.frequencies[i] = std::pow(1e3, -1.0 * i / rope_pairs);
  return shape;
}

DecoderShape WithExperts(DecoderShape shape, int experts, int top_k, int width, int shared_width) {
  shape.moe_layers = shape.layers;
  shape.experts = experts;
  shape.top_k = top_k;
  shape.expert_width = width;
  shape.dense_width = shared_width;
  return shape;
}

Rig::Rig(Device& device, const DecoderShape& shape)
    : device_(device),
      shape_(shape),
      weights_(device),
      plain_(shape_, weights_),
      embedding_(weights_.MakeMatrix({.part_outputs = {shape.vocabulary}, .inputs = shape.hidden},
                                     std::sqrt(static_cast<float>(shape.hidden)))),
      cache_(device.Allocate(ArenaTag::kCache, kPages * device.PageBytes(shape))) {
  std::vector<float> table = weights_.values(embedding_);
  std::fill_n(&table[Product(kZeroToken, shape.hidden)], shape.hidden, 0.0f);
  weights_.Store(embedding_, 0, 0, table);
}

void Rig::Poison(TokenId token) {
  std::vector<float> table = weights_.values(embedding_);
  std::fill_n(&table[Product(token, shape_.hidden)], shape_.hidden, 3e38f);
  weights_.Store(embedding_, 0, 0, table);
}

Rows Rig::Inputs(std::span<const TokenId> tokens) const {
  Rows rows;
  for (const TokenId token : tokens) rows.push_back(Input(token));
  return rows;
}

Rows Rig::ForEachToken(const std::function<Row(const Row&)>& formula) const {
  Rows rows;
  for (TokenId token = 0; token < shape_.vocabulary; ++token) rows.push_back(formula(Input(token)));
  return rows;
}

AttentionBlock Rig::MakeAttention(bool qk_norm, bool biased) {
  const int q = shape_.heads * shape_.head_dim;
  const int kv = shape_.kv_heads * shape_.head_dim;
  const Scheme& scheme = shape_.quantization.dense;
  return {.layer = shape_.layers - 1,
          .norm = weights_.MakeNorm(shape_.hidden),
          .qkv = weights_.MakeLinear({MatrixRole::kLinear, 1, {q, kv, kv}, shape_.hidden, scheme},
                                     biased),
          .q_norm = qk_norm ? weights_.MakeNorm(shape_.head_dim) : Vector{},
          .k_norm = qk_norm ? weights_.MakeNorm(shape_.head_dim) : Vector{},
          .out = weights_.MakeLinear({MatrixRole::kLinear, 1, {shape_.hidden}, q, scheme}, biased)};
}

MoeBlock Rig::MakeMoe(const Router& rules, int shared_width) {
  const int hidden = shape_.hidden;
  const int width = shape_.expert_width;
  const Quantization& schemes = shape_.quantization;
  MoeBlock block = {
      .moe_layer = shape_.moe_layers - 1,
      .norm = weights_.MakeNorm(hidden),
      .router = rules,
      .gate_up = weights_.MakeMatrix(
          {MatrixRole::kGated, shape_.experts, {width, width}, hidden, schemes.experts}),
      .down = weights_.MakeMatrix(
          {MatrixRole::kLinear, shape_.experts, {hidden}, width, schemes.experts_down()}),
      .shared =
          shared_width > 0 ? weights_.MakeMlp(hidden, shared_width, schemes.dense, false) : Mlp{}};
  block.router.weights = weights_.MakeMatrix({MatrixRole::kRouter, 1, {shape_.experts}, hidden});
  return block;
}

void Rig::Bind(const Pass& half_layers, HeadBlock head) {
  if (!head.weights) head = {weights_.MakeNorm(shape_.hidden), embedding_};
  executor_ = device_.MakeExecutor(shape_, kLimits);
  executor_->Bind(*cache_, [table = embedding_, half_layers, head](Operations& operations) {
    operations.Embed(table);
    half_layers(operations);
    operations.Head(head);
    operations.Sample();
  });
}

Rows Rig::Residuals(const Step& step) {
  executor_->Run(step);
  return Split(executor_->ReadResidual(), shape_.hidden);
}

Rows Rig::Additions(const Step& step) {
  Rows rows = Residuals(step);
  for (size_t row = 0; row < rows.size(); ++row) {
    std::ranges::transform(rows[row], Input(step.tokens.at(row)), rows[row].begin(), std::minus());
  }
  return rows;
}

Rows Rig::Routes(const Step& step, int moe_layer) {
  const std::span<const ExpertId> routes = executor_->Run(step).routes;
  Rows rows;
  const size_t stride = Product(shape_.moe_layers, shape_.top_k);
  for (size_t first = Product(moe_layer, shape_.top_k); first < routes.size(); first += stride) {
    const std::span<const ExpertId> experts = routes.subspan(first, shape_.top_k);
    rows.emplace_back(experts.begin(), experts.end());
  }
  return rows;
}

Rows Rig::Logits(const Step& step) {
  executor_->Run(step);
  return Split(executor_->ReadLogits(), shape_.vocabulary);
}

void RunMoe(Operations& operations, const MoeBlock& block) {
  operations.Route(block);
  operations.RunExperts(block);
  operations.Combine(block);
}

std::vector<TokenId> RandomTokens(int count, int vocabulary, int seed) {
  std::vector<TokenId> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = RandomWord(DeriveKey(2, seed), i) % vocabulary;
  return tokens;
}

Step PrefillStep(std::vector<TokenId> tokens) {
  constexpr int kLongest = 500;
  Step step = {.tokens = std::move(tokens), .pages = std::vector<PageId>(Rig::kPages)};
  std::iota(step.pages.begin(), step.pages.end(), 0);
  int pages = 0;
  for (int left = static_cast<int>(step.tokens.size()); left > 0; left -= kLongest) {
    step.ranges.push_back({0, std::min(left, kLongest), pages});
    pages += CeilDiv(step.ranges.back().count, kPageTokens);
  }
  step.pages.resize(pages);
  return step;
}

void CheckAtEachRowCount(const std::function<Rows(Step)>& observe, const Rows& expected,
                         const Tolerance& tolerance, const std::string& context,
                         Mismatches& mismatches) {
  Rows first_seen(expected.size());
  for (const int count : kRowCounts) {
    const std::vector<TokenId> tokens = RandomTokens(count, expected.size(), count);
    const Rows actual = observe(PrefillStep(tokens));
    Rows wanted;
    for (const TokenId token : tokens) wanted.push_back(expected[token]);
    const std::string mismatch = Mismatch(actual, wanted, tolerance);
    mismatches.Add(fmt::format("{}, {} rows", context, count), mismatch);
    if (!mismatch.empty()) continue;

    for (int row = 0; row < count; ++row) {
      Row& seen = first_seen[tokens[row]];
      if (seen.empty()) seen = actual[row];
      wanted[row] = seen;
    }
    mismatches.Add(
        fmt::format("{}, {} rows, against the same token's earlier bits", context, count),
        Mismatch(actual, wanted, {}));
  }
}

}  // namespace waybill
