#include "model/decoder.h"

#include <stdexcept>

#include "device/arena_layout.h"
#include "model/loader.h"

namespace waybill {
namespace {

void RunLayer(const LayerWeights& layer, Operations& operations) {
  operations.Attend(layer.attention);
  if (const auto* moe = std::get_if<MoeBlock>(&layer.ffn)) {
    operations.Route(*moe);
    operations.RunExperts(*moe);
    operations.Combine(*moe);
  } else {
    operations.FeedForward(std::get<DenseBlock>(layer.ffn));
  }
}

// Of most rows, later drafts need only K and V. The whole layer runs on one row for each proposal.
void RunDrafts(const DraftWeights& weights, Operations& operations) {
  operations.JoinSuccessors(weights.target_join);
  operations.WriteCache(weights.layer.attention);
  for (int draft = 0; draft < operations.drafts(); ++draft) {
    operations.JoinProposals(weights.own_join, draft);
    RunLayer(weights.layer, operations);
    operations.Head(weights.head);
    operations.Sample();
  }
}

}  // namespace

size_t WeightBytes(const Sizing& device, const ModelConfig& config) {
  ArenaLayout layout;
  LayOutWeights(device, config, layout);
  return layout.size();
}

Decoder::Decoder(Device& device, const ModelConfig& config)
    : device_(device), arena_(device.Allocate(ArenaTag::kWeights, WeightBytes(device, config))) {
  ArenaLayout layout(arena_->data());
  weights_ = LayOutWeights(device, config, layout);
  table_ = MakeWeightTable(config, weights_);
}

void Decoder::Load(const std::filesystem::path& folder, const std::filesystem::path& draft_folder) {
  LoadWeights(folder, draft_folder, table_, device_);
}

void Decoder::Randomize() {
  for (const Slot& slot : table_.slots) {
    if (!slot.Put(device_, slot.dummy)) throw std::logic_error("a dummy weight is not finite");
  }
}

void Decoder::BindTower(Executor& executor) const {
  if (!weights_.tower) return;
  executor.BindTower([this](TowerOperations& tower) { RunTower(*weights_.tower, tower); });
}

void Decoder::Forward(Operations& operations) const {
  operations.Embed(weights_.embedding);
  for (const LayerWeights& layer : weights_.layers) RunLayer(layer, operations);
  operations.Head(weights_.head);
  operations.Sample();
  if (weights_.draft) RunDrafts(*weights_.draft, operations);
}

}  // namespace waybill
