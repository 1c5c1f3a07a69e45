#include "model/tower.h"

namespace waybill {
namespace {

void RunMerger(const Merger& merger, NextRows next, TowerOperations& tower) {
  tower.Multiply(merger.first);
  tower.Activate(Activation::kGelu);
  tower.Multiply(merger.second);
  tower.Normalize(ToResidual::kReplaces, merger.norm, next);
}

}  // namespace

void RunTower(const TowerWeights& weights, TowerOperations& tower) {
  tower.Multiply(weights.patch_embedding);
  for (const TowerBlock& block : weights.blocks) {
    const bool first = &block == &weights.blocks.front();
    tower.Normalize(first ? ToResidual::kReplaces : ToResidual::kAdds, block.attention_norm,
                    NextRows::kSame);
    tower.Multiply(block.qkv);
    tower.Attend();
    tower.Multiply(block.out);
    tower.Normalize(ToResidual::kAdds, block.mlp_norm, NextRows::kSame);
    tower.Multiply(block.up);
    tower.Activate(Activation::kQuickGelu);
    tower.Multiply(block.down);
  }
  tower.Normalize(ToResidual::kAdds, weights.final_norm, NextRows::kCells);
  RunMerger(weights.spatial, NextRows::kTwice, tower);
  RunMerger(weights.temporal, NextRows::kSame, tower);
  tower.Multiply(weights.projection);
  tower.Finish(weights.feature_norm);
}

}  // namespace waybill
