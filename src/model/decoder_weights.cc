#include "model/decoder_weights.h"

#include <algorithm>
#include <numeric>

#include "image/patches.h"
#include "model/family.h"

namespace waybill {
namespace {

class Planner {
 public:
  Planner(const Sizing& device, const ModelConfig& config, ArenaLayout& layout)
      : device_(device),
        config_(config),
        family_(*FindFamily(config.model_type)),
        shape_(config.shape),
        layout_(layout) {}

  DecoderWeights TakeAll() {
    MatrixShape table = {.part_outputs = {shape_.vocabulary}, .inputs = shape_.hidden};
    DecoderWeights weights = {.embedding = TakeMatrix(table)};
    for (int layer = 0, moe_layer = 0; layer < shape_.layers; ++layer) {
      LayerWeights& next = weights.layers.emplace_back(TakeAttention(layer));
      if (config_.is_moe[layer]) {
        next.ffn = TakeMoe(moe_layer++);
      } else {
        next.ffn = TakeDense();
      }
    }
    table.scheme = config_.head_scheme();
    const bool shared = config_.tied_head && !config_.int8_head;
    weights.head = {TakeVector(shape_.hidden), shared ? weights.embedding : TakeMatrix(table)};
    if (shape_.draft_layers > 0) weights.draft = TakeDraft(weights);
    if (shape_.vision) weights.tower = TakeTower();
    return weights;
  }

 private:
  Vector TakeVector(int size) { return {size, layout_.Take<float>(size)}; }

  Vector TakeVectorIf(bool wanted, int size) { return wanted ? TakeVector(size) : Vector{}; }

  Matrix TakeMatrix(const MatrixShape& shape) {
    return {shape, layout_.TakeBytes(device_.PackedBytes(shape))};
  }

  Linear TakeLinear(MatrixRole role, std::array<int, 3> outputs, int inputs, bool bias) {
    const MatrixShape shape = {role, 1, outputs, inputs, shape_.quantization.dense};
    return {TakeMatrix(shape), TakeVectorIf(bias, shape.outputs())};
  }

  Mlp TakeMlp(int width) {
    return {TakeLinear(MatrixRole::kGated, {width, width}, shape_.hidden, config_.mlp_bias),
            TakeLinear(MatrixRole::kLinear, {shape_.hidden}, width, config_.mlp_bias)};
  }

  DenseBlock TakeDense() { return {TakeVector(shape_.hidden), TakeMlp(config_.ffn_width)}; }

  AttentionBlock TakeAttention(int layer) {
    const int q = shape_.heads * shape_.head_dim;
    const int kv = shape_.kv_heads * shape_.head_dim;
    return {.layer = layer,
            .norm = TakeVector(shape_.hidden),
            .qkv = TakeLinear(MatrixRole::kLinear, {q, kv, kv}, shape_.hidden, config_.qkv_bias),
            .q_norm = TakeVectorIf(config_.qk_norm, shape_.head_dim),
            .k_norm = TakeVectorIf(config_.qk_norm, shape_.head_dim),
            .out = TakeLinear(MatrixRole::kLinear, {shape_.hidden}, q, config_.out_bias)};
  }

  Router TakeRouter() {
    Router router = config_.router;
    const int text = shape_.group_experts();
    router.weights =
        TakeMatrix({MatrixRole::kRouter, 1, {text, shape_.experts - text}, shape_.hidden});
    router.bias = TakeVectorIf(config_.router_bias, shape_.experts);
    return router;
  }

  Matrix TakeExperts(MatrixRole role, int count, std::array<int, 3> outputs, int inputs) {
    const Quantization& quantization = shape_.quantization;
    return TakeMatrix(
        {role, count, outputs, inputs,
         role == MatrixRole::kGated ? quantization.experts : quantization.experts_down()});
  }

  MoeBlock TakeMoe(int moe_layer) {
    const int width = shape_.expert_width;
    const int held = HeldExperts(moe_layer, 0);
    MoeBlock block = {
        .moe_layer = moe_layer,
        .norm = TakeVector(shape_.hidden),
        .router = TakeRouter(),
        .gate_up = TakeExperts(MatrixRole::kGated, held, {width, width}, shape_.hidden),
        .down = TakeExperts(MatrixRole::kLinear, held, {shape_.hidden}, width),
        .shared = config_.shared_width > 0 ? TakeMlp(config_.shared_width) : Mlp{}};
    if (const int image_width = shape_.image_expert_width; image_width > 0) {
      const int count = HeldExperts(moe_layer, 1);
      block.image_gate_up =
          TakeExperts(MatrixRole::kGated, count, {image_width, image_width}, shape_.hidden);
      block.image_down = TakeExperts(MatrixRole::kLinear, count, {shape_.hidden}, image_width);
    }
    return block;
  }

  int HeldExperts(int moe_layer, int group) const {
    const std::vector<int> indices = ExpertIndices(shape_, moe_layer);
    const size_t experts = shape_.group_experts();
    return std::ranges::max(std::span(indices).subspan(group * experts, experts)) + 1;
  }

  TowerWeights TakeTower() {
    const auto linear = [&](int outputs, int inputs, bool bias = true) {
      return Linear{TakeMatrix({.part_outputs = {outputs}, .inputs = inputs}),
                    TakeVectorIf(bias, outputs)};
    };
    const auto norm = [&](int size) { return LayerNorm{TakeVector(size), TakeVector(size)}; };
    const int width = shape_.vision.width;
    const int mlp = shape_.vision.mlp_width;
    const int cell = shape_.vision.cell_width();
    TowerWeights tower = {.patch_embedding = linear(width, kPatchValues, /*bias=*/false),
                          .final_norm = norm(width),
                          .spatial = {linear(cell, cell), linear(cell, cell), norm(cell)},
                          .temporal = {linear(cell, 2 * cell), linear(cell, cell), norm(cell)},
                          .projection = linear(shape_.hidden, cell),
                          .feature_norm = TakeVector(shape_.hidden)};
    for (int block = 0; block < config_.tower_depth; ++block) {
      tower.blocks.push_back({norm(width), linear(3 * width, width), linear(width, width),
                              norm(width), linear(mlp, width), linear(width, mlp)});
    }
    return tower;
  }

  HeadBlock TakeDraftHead(HeadBlock head) {
    if (!family_.draft->head_norm.empty()) head.norm = TakeVector(shape_.hidden);
    const Element weight = shape_.quantization.dense.weight;
    if (config_.int8_head || weight == Element::kBf16 || weight == Element::kInt4) return head;
    return {head.norm,
            TakeLinear(MatrixRole::kLinear, {shape_.vocabulary}, shape_.hidden, false).weights};
  }

  DraftWeights TakeDraft(const DecoderWeights& target) {
    const JoinBlock join = {
        .embedding = target.embedding,
        .embedding_norm = TakeVector(shape_.hidden),
        .hidden_norm = TakeVector(shape_.hidden),
        .projection = {TakeMatrix({.part_outputs = {shape_.hidden}, .inputs = 2 * shape_.hidden})}};
    DraftWeights draft = {join, join, {TakeAttention(shape_.layers)}, TakeDraftHead(target.head)};
    draft.layer.attention.first_key = 1;
    if (config_.draft.is_moe) {
      draft.layer.ffn = TakeMoe(kUnrecorded);
    } else {
      draft.layer.ffn = TakeDense();
    }
    if (config_.draft.normed_target_state) draft.target_join.state_norm = target.head.norm;
    if (config_.draft.normed_own_state) draft.own_join.state_norm = draft.head.norm;
    return draft;
  }

  const Sizing& device_;
  const ModelConfig& config_;
  const Family& family_;
  const DecoderShape& shape_;
  ArenaLayout& layout_;
};

}  // namespace

std::vector<int> ExpertIndices(const DecoderShape& shape, int moe_layer) {
  std::vector<int> indices(shape.experts);
  std::iota(indices.begin(), indices.end(), 0);
  const ExchangeShape& exchange = shape.exchange;
  if (exchange.ranks > 1) {
    // A rank's own rows go to every expert that it holds.
    const int layer = moe_layer == kUnrecorded ? shape.moe_layers : moe_layer;
    const size_t first = Product(layer * exchange.ranks + exchange.rank, shape.experts);
    for (int& index : indices) {
      const ExpertHome& home = exchange.homes[first + index];
      index = home.rank == exchange.rank ? home.slot : kNotHeld;
    }
  }
  const int text_slots = std::ranges::max(std::span(indices).first(shape.group_experts())) + 1;
  for (int& index : std::span(indices).subspan(shape.group_experts())) {
    if (index != kNotHeld) index -= text_slots;
  }
  return indices;
}

DecoderWeights LayOutWeights(const Sizing& device, const ModelConfig& config, ArenaLayout& layout) {
  return Planner(device, config, layout).TakeAll();
}

}  // namespace waybill
