#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "device/arena_layout.h"
#include "device/device.h"
#include "model/config.h"
#include "model/tower.h"

namespace waybill {

struct LayerWeights {
  AttentionBlock attention;
  std::variant<DenseBlock, MoeBlock> ffn;
};

struct DraftWeights {
  JoinBlock target_join;  // Takes the target's residual.
  JoinBlock own_join;     // Takes this layer's. The two differ only in their state_norm.
  LayerWeights layer;
  // Reading the head is most of a draft's cost, and its precision changes only how many drafts are
  // accepted. So where dense layers have 8 bits, this is a copy of the target's in their scheme.
  HeadBlock head;
};

// Views of one arena.
struct DecoderWeights {
  Matrix embedding;
  std::vector<LayerWeights> layers;
  HeadBlock head;
  std::optional<DraftWeights> draft;
  std::optional<TowerWeights> tower;
};

constexpr int kNotHeld = -1;

// For each of a layer's experts, the index of its matrices on this rank, or kNotHeld. Each group
// counts from 0.
std::vector<int> ExpertIndices(const DecoderShape& shape, int moe_layer);

// Takes room for every weight from `layout`. A tied head takes none.
DecoderWeights LayOutWeights(const Sizing& device, const ModelConfig& config, ArenaLayout& layout);

}  // namespace waybill
