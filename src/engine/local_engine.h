#pragma once

#include <functional>
#include <memory>

#include "device/step.h"
#include "engine/engine.h"

namespace waybill {

class Group;

// Runs one step, as Executor::Run() does, and owns all that it needs for that.
using Forward = std::function<StepResult(const Step&)>;

// An engine whose own thread plans, runs and commits steps. Without a group it is alone.
std::unique_ptr<Engine> MakeLocalEngine(EngineInfo info, const StepLimits& limits, Forward forward,
                                        std::shared_ptr<Group> group = nullptr);

}  // namespace waybill
