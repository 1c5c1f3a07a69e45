// What the decoder tells a back end: its shape once, and each half-layer's weights at every use.
// docs/numerics.md says where each result is rounded.
#pragma once

#include <cstdint>
#include <vector>

#include "device/exchange.h"
#include "device/vision.h"
#include "device/weights.h"
#include "quant/scheme.h"

namespace waybill {

// Pair i of each head turns by position * frequencies[i], a product taken in fp32.
struct Rope {
  std::vector<float> frequencies;
  bool interleaved = false;  // Pair i is (2i, 2i + 1), not (i, i + pairs).
  float magnitude = 1;       // Multiplies the cosine and the sine.
  int spatial_pairs = 0;     // The first so many turn by a row's height and width, alternately.
};

struct DecoderShape {
  int vocabulary = 0;
  int hidden = 0;
  int layers = 0;
  int draft_layers = 0;  // 0 or 1. Its K and V follow the others' in each page.
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int dense_width = 0;  // Of the widest dense FFN or shared expert; 0 if there is none.
  int moe_layers = 0;   // When 0, so are the next three.
  int experts = 0;
  int top_k = 0;
  int expert_width = 0;
  Rope rope;
  float norm_epsilon = 0;
  float embedding_scale = 1;
  float attention_scale = 1;
  float residual_scale = 1;
  float logit_divisor = 1;
  Quantization quantization;
  ExchangeShape exchange;
  bool fp8_cache = false;  // K and V are e4m3, with a scale for each position and head.

  VisionShape vision;
  // If not 0, the upper half of the experts are a second group, of this width. The tokens of
  // `vision` choose among those alone, and all others among the lower half.
  int image_expert_width = 0;

  int expert_groups() const { return image_expert_width > 0 ? 2 : 1; }
  int group_experts() const { return experts / expert_groups(); }
  int GroupOf(TokenId token) const { return vision.tokens.Contains(token) ? 1 : 0; }
};

struct Linear {
  Matrix weights;
  Vector bias;  // Optional.
};

struct AttentionBlock {
  int layer = 0;      // Whose K and V in each page.
  int first_key = 0;  // 1 in the draft layer, whose slot 0 is never written and may hold anything.
  Vector norm;
  Linear qkv;
  Vector q_norm, k_norm;  // Both or neither; each is one head wide.
  Linear out;
};

struct Mlp {
  Linear gate_up;
  Linear down;

  explicit operator bool() const { return static_cast<bool>(down.weights); }
};

struct DenseBlock {
  Vector norm;
  Mlp mlp;
};

enum class Gate : uint8_t { kSoftmax, kSigmoid };

// With s the gate of the router's logits, the experts are the top_k of s + bias, listed by falling
// value with ties to the lower id. Without a bias they are ranked by the logits themselves. A NaN
// ranks last, so ids are always distinct and in range.
struct Router {
  Matrix weights;  // With a part for each group of experts. A row sees only its own group's.
  Vector bias;     // Optional.
  Gate gate = Gate::kSoftmax;
  // The experts are cut into equal runs, each scored by the sum of its two largest s + bias. Only
  // those of the best `kept_runs` can be chosen.
  int runs = 1;
  int kept_runs = 1;
  // An expert's weight is scale * (s / max(sum of the chosen s, least_sum)), or scale * s.
  bool normalize = true;
  float least_sum = 1e-20f;
  float scale = 1;
};

constexpr int kUnrecorded = -1;

struct MoeBlock {
  int moe_layer = 0;  // Its place in a row of routes; kUnrecorded in the draft layer.
  Vector norm;
  Router router;
  Matrix gate_up, down;  // Of the routed experts that this rank holds.
  Mlp shared;            // Optional.
  // Of the image experts that it holds, whose slots follow the others'. Either count may be 0.
  Matrix image_gate_up = {{.count = 0}}, image_down = {{.count = 0}};

  int held_experts() const { return down.shape.count + image_down.shape.count; }
};

struct HeadBlock {
  Vector norm;
  Matrix weights;  // bf16 (maybe the embedding itself), w8a8 or, in a draft, the dense scheme.
};

// The draft layer's input: residual = projection([embedding_norm(embedding[token]) ;
// hidden_norm(h)]), where the state h is state_norm of an earlier residual, in fp32.
struct JoinBlock {
  Matrix embedding;
  Vector state_norm;  // Optional.
  Vector embedding_norm;
  Vector hidden_norm;
  Linear projection;  // bf16.
};

}  // namespace waybill
