// What ERNIE 4.5 VL adds to a config, as Baidu spells it and as `transformers` does. `file` is all
// of config.json, and `text` the object in it that describes the decoder. Both throw FileError.
#pragma once

#include <filesystem>

#include "checkpoint/config_file.h"
#include "model/config.h"
#include "model/family.h"

namespace waybill {

// The family with the text experts' settings filled in, since their keys may hold pairs.
Family WithTextExperts(const ConfigFile& text, Family family, int layers);

// Adds the tower, the image experts and the 3-D positions to the config of the text decoder. The
// range of pixels comes from the folder's processor config, if it has one.
void AddVision(const std::filesystem::path& folder, const ConfigFile& file, const ConfigFile& text,
               ModelConfig& config);

}  // namespace waybill
