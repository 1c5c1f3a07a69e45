#include "engine/loaded_model.h"

#include <utility>

#include "engine/ranks/joining.h"

namespace waybill {

LoadedModel::LoadedModel(std::unique_ptr<Device> device, const ModelConfig& config,
                         const MemoryPlan& plan, const EngineOptions& options,
                         std::shared_ptr<Group> group, Transport* transport)
    : group_(std::move(group)), device_(std::move(device)), decoder_(*device_, config) {
  if (options.dummy_weights) {
    decoder_.Randomize();
  } else {
    decoder_.Load(options.model, options.draft_model);
  }
  cache_ = device_->Allocate(ArenaTag::kCache, plan.pages * device_->PageBytes(config.shape));
  executor_ = device_->MakeExecutor(config.shape, plan.limits);
  if (config.shape.exchange.ranks > 1) {
    executor_->Connect(transport ? Link{.transport = transport}
                                 : OpenLink(*group_, options.parallel, *device_, transport_));
    on_failure_ = group_->Subscribe(Topic::kFailed,
                                    [this](int, const std::string&) { executor_->Disconnect(); });
  }
  executor_->Bind(*cache_, [this](Operations& operations) { decoder_.Forward(operations); });
  decoder_.BindTower(*executor_);
}

void LoadedModel::Release(const control::Memory& memory) {
  if (memory.cache) {
    cache_->Release(/*keep=*/false);
    executor_->Release();
  }
  if (memory.weights) decoder_.arena().Release(/*keep=*/true);
}

void LoadedModel::Restore(const control::Memory& memory) {
  if (memory.weights) decoder_.arena().Restore();
  if (memory.cache) {
    cache_->Restore();
    executor_->Restore();
    ForgetImages();
  }
}

}  // namespace waybill
