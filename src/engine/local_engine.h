#pragma once

#include <memory>

#include "engine/engine.h"
#include "engine/loaded_model.h"

namespace waybill {

// An engine whose own thread plans, runs and commits steps. It returns once every rank has one.
std::unique_ptr<Engine> MakeLocalEngine(EngineInfo info, const StepLimits& limits,
                                        std::unique_ptr<LoadedModel> model,
                                        std::shared_ptr<Group> group);

}  // namespace waybill
