#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/safetensors.h"
#include "device/device.h"
#include "model/sources.h"
#include "model/weight_table.h"

namespace waybill {

// One for each slot, after every check that needs no values. Throws FileError.
std::vector<Source> FindSources(const std::filesystem::path& folder,
                                const std::filesystem::path& draft_folder,
                                const WeightTable& table);

// Fills every slot from the folder's safetensors, as Decoder::Load() describes. It holds a few
// slots' values in host memory: the next ones are read while the device packs one.
void LoadWeights(const std::filesystem::path& folder, const std::filesystem::path& draft_folder,
                 const WeightTable& table, Device& device);

// For an update. Both set `filled` for the slots that they reach, after the checks and before any
// weight is written. A folder may lack the draft layer's tensors, and a list may lack any.
void UpdateWeights(const std::filesystem::path& folder, const WeightTable& table, Device& device,
                   std::vector<bool>& filled);
void UpdateWeights(StoredTensors tensors, const WeightTable& table, Device& device,
                   std::vector<bool>& filled);

}  // namespace waybill
