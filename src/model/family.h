// A family is data: how its config.json and its tensors spell the one decoder. Every default is
// that of the family's class in `transformers`.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "base/ids.h"
#include "device/blocks.h"
#include "model/config.h"

namespace waybill {

// The value of `key` in config.json, else that of an alias, else `fallback`. A family that gives no
// key has no choice.
template <class T>
struct Setting {
  T fallback = {};
  std::string_view key;
  std::string_view alias;
  std::string_view last_alias;
};

// For the keys that all families spell alike.
struct CommonDefaults {
  int vocabulary = 0;
  int hidden = 0;
  int ffn_width = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;  // 0: as many as heads.
  int head_dim = 0;  // 0: hidden / heads.
  int context_length = 0;
  double norm_epsilon = 0;
  double rope_theta = 10'000;
  bool tied_head = false;
  TokenId eos = kNoToken;
};

struct MoeSettings {
  Setting<int> experts;  // 0 in a dense family.
  Setting<int> top_k;
  Setting<int> expert_width;
  Setting<int> shared_experts;

  // Layer l has experts if first_layer <= l <= last_layer (-1: the last), `interval` divides l + 1,
  // and the list under `dense_layers_key` does not hold l.
  Setting<int> first_layer = {0};
  Setting<int> last_layer = {-1};
  Setting<int> interval = {1};
  std::string_view dense_layers_key;
  std::string_view layer_types_key;  // A list of "dense" and "sparse", which overrides all that.

  Gate gate = Gate::kSoftmax;
  Setting<bool> biased = {true};  // If the family's tensors name a router bias.
  Setting<int> runs = {1};
  Setting<int> kept_runs = {1};
  Setting<bool> normalize = {true};
  Setting<double> least_sum = {1e-20};
  Setting<double> scale = {1};
};

// A tensor's name below its layer's, as published and as `state_dict()` has it, if that differs.
struct TensorName {
  std::string_view published;
  std::string_view in_memory;
};

struct MoeTensors {
  TensorName router = {"mlp.gate.weight"};
  TensorName router_bias;  // Empty if there is none.
  // What precedes "<expert>.gate_proj.weight". Empty if experts only come fused.
  std::string_view each_expert = "mlp.experts.";
  TensorName fused_gate_up = {"mlp.experts.gate_up_proj"};
  TensorName fused_down = {"mlp.experts.down_proj"};
  bool transposed_router = false;  // As published, it is [hidden, experts].
};

// The multi-token-prediction layer. Its tensors' names all start with `prefix`.
struct DraftFamily {
  DraftConfig config;
  std::string_view prefix;  // Empty: that of one more layer after the target's last.
  std::string_view embedding_norm;
  std::string_view hidden_norm;
  std::string_view projection;
  std::string_view layer;      // What precedes the names that every layer has.
  std::string_view head_norm;  // Empty: it shares the target's.
};

struct Family {
  std::string_view model_type;
  CommonDefaults defaults;

  std::string_view removed_layers_key;  // So many of the last layers are left out; true is one.
  bool interleaved_rope = false;
  Setting<double> rotary_fraction = {1};
  Setting<bool> qk_norm;
  Setting<bool> qkv_bias;
  Setting<bool> out_bias;
  Setting<bool> mlp_bias;
  Setting<bool> head_bias;  // Refused: no back end has one.

  Setting<double> embedding_scale = {1};
  Setting<double> attention_scale = {0};  // 0: the inverse root of the head size.
  Setting<double> residual_scale = {1};
  Setting<double> logit_divisor = {1};

  MoeSettings moe;
  MoeTensors moe_tensors;
  std::optional<DraftFamily> draft;

  // ERNIE 4.5 VL's tower, and a second group of experts with these names.
  std::optional<MoeTensors> image_moe_tensors;

  bool has_vision() const { return image_moe_tensors.has_value(); }
};

std::span<const Family> Families();

// Null if there is none.
const Family* FindFamily(std::string_view model_type);

}  // namespace waybill
