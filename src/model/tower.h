// ERNIE 4.5 VL's vision tower and resampler. Their matrices stay in bf16 under every scheme.
#pragma once

#include <vector>

#include "device/blocks.h"

namespace waybill {

struct TowerBlock {
  LayerNorm attention_norm;
  Linear qkv, out;
  LayerNorm mlp_norm;
  Linear up, down;
};

// One of the resampler's two stages.
struct Merger {
  Linear first, second;
  LayerNorm norm;
};

struct TowerWeights {
  Linear patch_embedding;
  std::vector<TowerBlock> blocks;
  LayerNorm final_norm;
  Merger spatial, temporal;
  Linear projection;
  Vector feature_norm;
};

void RunTower(const TowerWeights& weights, TowerOperations& tower);

}  // namespace waybill
