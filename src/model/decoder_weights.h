#pragma once

#include <variant>
#include <vector>

#include "device/arena_layout.h"
#include "device/device.h"
#include "model/config.h"

namespace waybill {

struct LayerWeights {
  AttentionBlock attention;
  std::variant<DenseBlock, MoeBlock> ffn;
};

// Views of one arena.
struct DecoderWeights {
  Matrix embedding;
  std::vector<LayerWeights> layers;
  HeadBlock head;
};

// Takes room for every weight from `layout`. A tied head takes none.
DecoderWeights LayOutWeights(const Device& device, const ModelConfig& config, ArenaLayout& layout);

}  // namespace waybill
