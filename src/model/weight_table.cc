#include "model/weight_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "base/arithmetic.h"
#include "base/hash.h"
#include "model/family.h"

namespace waybill {
namespace {

// Dummy weights should load the experts as evenly as trained ones. The embedding has a deviation of
// 1, and half-layers add little to it. If they added much, attention would pull all tokens the same
// way and a few experts would get all the traffic.
constexpr float kReadGain = 1;
constexpr float kWriteGain = 0.1f;
constexpr RandomValues kDummyNorm = {.mean = 1, .deviation = 0.02f};
constexpr RandomValues kDummyBias = {.deviation = 0.02f};

RandomValues DummyMatrix(const Matrix& matrix, float gain) {
  return {.deviation = gain / std::sqrt(static_cast<float>(matrix.shape.inputs))};
}

std::string LayerPrefix(int layer) { return fmt::format("model.layers.{}.", layer); }

// ERNIE stores its router's bias as [1, experts].
std::span<const int64_t> WithoutLeadingOnes(std::span<const int64_t> shape) {
  while (!shape.empty() && shape.front() == 1) shape = shape.subspan(1);
  return shape;
}

// What `state_dict()` has for a part of ERNIE 4.5 VL's published names, and last what the hub has.
constexpr std::pair<std::string_view, std::string_view> kVisionSpellings[] = {
    {"model.embed_tokens.", "model.language_model.embed_tokens."},
    {"model.layers.", "model.language_model.layers."},
    {"model.norm.", "model.language_model.norm."},
    {"_linear.0.", "_linear.fc1."},
    {"_linear.2.", "_linear.fc2."},
    {"_linear.3.", "_linear.ln."},
    {"model.vision_model.", "model.vision_tower."},
    {"model.vision_model.", "vision_model."},
};

using PartNames = std::initializer_list<std::string_view>;

class TableMaker {
 public:
  explicit TableMaker(const ModelConfig& config)
      : config_(config), family_(*FindFamily(config.model_type)), moe_names_(family_.moe_tensors) {}

  WeightTable Make(const DecoderWeights& weights) && {
    const RandomValues embedding = {.deviation = 1 / config_.shape.embedding_scale};
    AddMatrix({"model.embed_tokens.weight", config_.tied_head ? "lm_head.weight" : ""},
              {weights.embedding}, embedding);
    if (!config_.tied_head) AddMatrix({"lm_head.weight"}, {weights.head.weights}, embedding);
    // A draft has a head of its own only where the target's is not quantized, so one copy will do.
    table_.head_slot = table_.slots.size() - 1;
    const Matrix& quantized = weights.draft ? weights.draft->head.weights : weights.head.weights;
    Slot& head = table_.slots.back();
    if (quantized.data != std::get<MatrixPart>(head.place).matrix.data) head.copy = quantized;
    AddHeadNorm("model.norm.weight", weights.head);
    for (const LayerWeights& layer : weights.layers) {
      prefix_ = LayerPrefix(layer.attention.layer);
      Add(layer);
    }
    table_.text_slots = table_.slots.size();
    if (weights.tower) Add(*weights.tower);
    table_.target_slots = table_.slots.size();
    if (family_.draft) {
      prefix_ = family_.draft->prefix;
      if (prefix_.empty()) prefix_ = LayerPrefix(config_.shape.layers);
      table_.ignored_prefixes = {prefix_};
      if (weights.draft) Add(*weights.draft, *family_.draft);
    }
    return std::move(table_);
  }

 private:
  // The dummy gives logits a deviation of 1. Its mean is 0, or a tied head would repeat its input.
  void AddHeadNorm(std::string_view name, const HeadBlock& head) {
    const float gain = config_.shape.logit_divisor * config_.shape.embedding_scale;
    AddVector({name}, head.norm, DummyMatrix(head.weights, gain));
  }

  void Add(const DraftWeights& draft, const DraftFamily& names) {
    const JoinBlock& join = draft.target_join;
    const Matrix& projection = join.projection.weights;
    AddVector({names.embedding_norm}, join.embedding_norm, kDummyNorm);
    AddVector({names.hidden_norm}, join.hidden_norm, kDummyNorm);
    AddMatrix({names.projection}, {projection}, DummyMatrix(projection, kReadGain));
    if (!names.head_norm.empty()) AddHeadNorm(names.head_norm, draft.head);
    prefix_ += names.layer;
    Add(draft.layer);
  }

  void Add(const LayerWeights& layer) {
    Add(layer.attention);
    std::visit([this](const auto& ffn) { Add(ffn); }, layer.ffn);
  }

  void Add(const AttentionBlock& block) {
    AddVector({"input_layernorm.weight"}, block.norm, kDummyNorm);
    AddLinear("self_attn.", {"q_proj", "k_proj", "v_proj"}, block.qkv, kReadGain);
    AddVector({"self_attn.q_norm.weight"}, block.q_norm, kDummyNorm);
    AddVector({"self_attn.k_norm.weight"}, block.k_norm, kDummyNorm);
    AddLinear("self_attn.", {"o_proj"}, block.out, kWriteGain);
  }

  void Add(const DenseBlock& block) {
    AddVector({"post_attention_layernorm.weight"}, block.norm, kDummyNorm);
    AddMlp("mlp.", block.mlp);
  }

  void Add(const MoeBlock& block) {
    AddVector({"post_attention_layernorm.weight"}, block.norm, kDummyNorm);
    AddRouter(block.router);
    const std::vector<int> indices = ExpertIndices(config_.shape, block.moe_layer);
    for (int group = 0; group < config_.shape.expert_groups(); ++group) {
      const MoeTensors& names = NamesOf(group);
      AddExperts(names.fused_gate_up, {"gate_proj", "up_proj"},
                 group == 0 ? block.gate_up : block.image_gate_up, group, indices, kReadGain);
      AddExperts(names.fused_down, {"down_proj"}, group == 0 ? block.down : block.image_down, group,
                 indices, kWriteGain);
    }
    if (block.shared) AddMlp("mlp.shared_experts.", block.shared);
  }

  const MoeTensors& NamesOf(int group) const {
    return group == 0 ? moe_names_ : *family_.image_moe_tensors;
  }

  // Of a VL model's names, those that fill one slot in its own order are listed first.
  void AddRouter(const Router& router) {
    const int groups = config_.shape.expert_groups();
    const int experts = config_.shape.group_experts();
    for (int group = 0; group < groups; ++group) {
      const TensorName& name = NamesOf(group).router;
      const bool transposed = NamesOf(group).transposed_router;
      AddMatrix(transposed ? TensorName{name.in_memory, name.published} : name,
                {router.weights, 0, group}, DummyMatrix(router.weights, kReadGain));
      table_.tensors.back().transposed = transposed;
    }
    if (!router.bias) return;
    if (groups == 1) return AddVector(moe_names_.router_bias, router.bias, {});
    const size_t first_slot = table_.slots.size();
    for (int group = 0; group < groups; ++group) {
      AddName({NamesOf(group).router_bias.in_memory}, {experts},
              AddSlot({VectorPart{router.bias, group * experts, experts}}));
    }
    AddName({moe_names_.router_bias.published}, {groups, experts}, first_slot);
  }

  void Add(const TowerWeights& tower) {
    prefix_ = "model.vision_model.";
    AddTowerLinear("patch_embed.proj", tower.patch_embedding);
    AddLayerNorm("ln", tower.final_norm);
    for (size_t index = 0; index < tower.blocks.size(); ++index) {
      const TowerBlock& block = tower.blocks[index];
      prefix_ = fmt::format("model.vision_model.blocks.{}.", index);
      AddLayerNorm("norm1", block.attention_norm);
      AddTowerLinear("attn.qkv", block.qkv);
      AddTowerLinear("attn.proj", block.out, kWriteGain);
      AddLayerNorm("norm2", block.mlp_norm);
      AddTowerLinear("mlp.fc1", block.up);
      AddTowerLinear("mlp.fc2", block.down, kWriteGain);
    }
    prefix_ = "model.resampler_model.";
    for (const auto& [name, merger] : {std::pair("spatial_linear", &tower.spatial),
                                       std::pair("temporal_linear", &tower.temporal)}) {
      AddTowerLinear(fmt::format("{}.0", name), merger->first);
      AddTowerLinear(fmt::format("{}.2", name), merger->second);
      AddLayerNorm(fmt::format("{}.3", name), merger->norm);
    }
    AddTowerLinear("mlp", tower.projection);
    AddVector({"after_norm.weight"}, tower.feature_norm, kDummyNorm);
    for (const auto& [published, other] : kVisionSpellings) AddSpelling(published, other);
  }

  void AddTowerLinear(std::string_view name, const Linear& linear, float gain = kReadGain) {
    AddLinear("", {name}, linear, gain);
  }

  void AddLayerNorm(std::string_view name, const LayerNorm& norm) {
    AddVector({fmt::format("{}.weight", name)}, norm.weights, kDummyNorm);
    AddVector({fmt::format("{}.bias", name)}, norm.bias, kDummyBias);
  }

  // Every name so far that holds `published` also goes by one with `other` in its place.
  void AddSpelling(std::string_view published, std::string_view other) {
    for (size_t index = 0, end = table_.tensors.size(); index < end; ++index) {
      const size_t at = table_.tensors[index].name.find(published);
      if (at == std::string::npos) continue;
      TensorEntry entry = table_.tensors[index];
      entry.name.replace(at, published.size(), other);
      table_.tensors.push_back(std::move(entry));
    }
  }

  void AddMlp(std::string_view module, const Mlp& mlp) {
    AddLinear(module, {"gate_proj", "up_proj"}, mlp.gate_up, kReadGain);
    AddLinear(module, {"down_proj"}, mlp.down, kWriteGain);
  }

  void AddLinear(std::string_view module, PartNames parts, const Linear& linear, float gain) {
    int part = 0;
    int first = 0;
    for (const std::string_view name : parts) {
      const int outputs = linear.weights.shape.part_outputs[part];
      AddMatrix({fmt::format("{}{}.weight", module, name)}, {linear.weights, 0, part++},
                DummyMatrix(linear.weights, gain));
      if (!linear.bias) continue;
      AddName({fmt::format("{}{}.bias", module, name)}, {outputs},
              AddSlot({VectorPart{linear.bias, first, outputs}, kDummyBias}));
      first += outputs;
    }
  }

  void AddExperts(const TensorName& fused, PartNames parts, const Matrix& matrix, int group,
                  const std::vector<int>& indices, float gain) {
    const int experts = config_.shape.group_experts();
    const size_t first_slot = table_.slots.size();
    const std::string_view module = moe_names_.each_expert;
    for (int expert = group * experts; expert < (group + 1) * experts; ++expert) {
      int part = 0;
      for (const std::string_view name : parts) {
        AddMatrix({module.empty() ? "" : fmt::format("{}{}.{}.weight", module, expert, name)},
                  {matrix, indices[expert], part++}, DummyMatrix(matrix, gain));
      }
    }
    AddName(fused, {experts, matrix.shape.outputs(), matrix.shape.inputs}, first_slot);
  }

  void AddMatrix(const TensorName& name, const MatrixPart& place, const RandomValues& dummy) {
    const MatrixShape& shape = place.matrix.shape;
    AddName(name, {shape.part_outputs[place.part], shape.inputs}, AddSlot({place, dummy}));
  }

  void AddVector(const TensorName& name, const Vector& vector, const RandomValues& dummy) {
    if (vector) AddName(name, {vector.size}, AddSlot({VectorPart{vector, 0, vector.size}, dummy}));
  }

  size_t AddSlot(Slot slot) {
    slot.dummy.key = DeriveKey(0, table_.slots.size());
    table_.slots.push_back(slot);
    return table_.slots.size() - 1;
  }

  // Names the tensor that fills the slots from `first_slot` to the last one so far.
  void AddName(const TensorName& name, const std::vector<int64_t>& shape, size_t first_slot) {
    for (const std::string_view form : {name.published, name.in_memory}) {
      if (form.empty()) continue;
      table_.tensors.push_back(
          {prefix_ + std::string(form), shape, first_slot, table_.slots.size() - first_slot});
    }
  }

  const ModelConfig& config_;
  const Family& family_;
  const MoeTensors& moe_names_;
  std::string prefix_;
  WeightTable table_;
};

}  // namespace

size_t Slot::elements() const {
  if (const auto* part = std::get_if<VectorPart>(&place)) return part->count;
  const auto& [matrix, index, part] = std::get<MatrixPart>(place);
  return Product(matrix.shape.part_outputs[part], matrix.shape.inputs);
}

bool Slot::held() const {
  const auto* part = std::get_if<MatrixPart>(&place);
  return part == nullptr || part->index != kNotHeld;
}

bool Slot::Put(Device& device, const Values& values) const {
  if (!held()) return true;
  if (const auto* part = std::get_if<VectorPart>(&place)) {
    return device.Put(part->vector, part->first, part->count, values);
  }
  const auto& [matrix, index, part] = std::get<MatrixPart>(place);
  return device.Put(matrix, index, part, values) && (!copy || device.Put(copy, 0, 0, values));
}

bool TensorEntry::Takes(std::span<const int64_t> given) const {
  if (transposed) return std::equal(shape.rbegin(), shape.rend(), given.begin(), given.end());
  return std::ranges::equal(WithoutLeadingOnes(shape), WithoutLeadingOnes(given));
}

WeightTable MakeWeightTable(const ModelConfig& config, const DecoderWeights& weights) {
  return TableMaker(config).Make(weights);
}

WeightTable MakeTableOfShapes(const Sizing& device, const ModelConfig& config) {
  static std::byte nowhere;  // A weight without an address would count as absent.
  ArenaLayout layout(&nowhere);
  return MakeWeightTable(config, LayOutWeights(device, config, layout));
}

}  // namespace waybill
