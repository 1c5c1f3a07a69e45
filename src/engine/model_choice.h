#pragma once

#include "engine/options.h"
#include "model/config.h"

namespace waybill {

// The model that `options` name, in the formats that they ask for. Throws ConfigError or FileError.
ModelConfig ReadChosenModel(const EngineOptions& options, bool with_draft);

}  // namespace waybill
