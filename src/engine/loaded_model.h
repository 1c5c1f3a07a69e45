#pragma once

#include <memory>

#include "device/device.h"
#include "engine/commands.h"
#include "engine/memory_plan.h"
#include "engine/options.h"
#include "model/decoder.h"
#include "parallel/group/group.h"

namespace waybill {

// A decoder on its device, ready to run steps.
class LoadedModel {
 public:
  // Rows travel to other ranks by `transport`, or else by a link that this opens.
  LoadedModel(std::unique_ptr<Device> device, const ModelConfig& config, const MemoryPlan& plan,
              const EngineOptions& options, std::shared_ptr<Group> group, Transport* transport);

  StepResult Run(const Step& step, const std::function<void()>& meanwhile) {
    return executor_->RunWhile(step, meanwhile);
  }

  // Both throw ConfigError if memory is short, and may be repeated.
  void Release(const control::Memory& memory);
  void Restore(const control::Memory& memory);

  // Drops the features that the executor keeps of the last image.
  void ForgetImages() { decoder_.BindTower(*executor_); }

  Device& device() const { return *device_; }
  const Decoder& decoder() const { return decoder_; }

 private:
  // In the order of their lifetimes.
  std::shared_ptr<Group> group_;
  std::unique_ptr<Device> device_;
  Decoder decoder_;
  std::unique_ptr<Arena> cache_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Executor> executor_;
  Group::Subscription on_failure_;
};

}  // namespace waybill
