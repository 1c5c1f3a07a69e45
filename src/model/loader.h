#pragma once

#include <filesystem>

#include "device/device.h"
#include "model/weight_table.h"

namespace waybill {

// Fills every slot from the folder's safetensors, as Decoder::Load() describes. It holds two slots'
// values in host memory: one is read while the device packs the other.
void LoadWeights(const std::filesystem::path& folder, const std::filesystem::path& draft_folder,
                 const WeightTable& table, Device& device);

}  // namespace waybill
