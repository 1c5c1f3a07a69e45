// Shared by the readers of each kind of `quantization_config`.
#pragma once

#include <string_view>

#include "checkpoint/config_file.h"
#include "model/formats/stored_format.h"

namespace waybill::formats {

StoredFormat ReadCompressedTensors(const ConfigFile& config);
StoredFormat ReadFastDeploy(const ConfigFile& config);

inline bool IsRoutedExpert(std::string_view module) {
  return module.find(".experts.") != std::string_view::npos;
}

// e4m3 in blocks of 128 by 128, as PyTorch's checkpoints have it.
CodeFormat BlockFp8();

// The inputs that share a scale: a multiple of 128, or kWholeDimension for -1.
int ReadGroupSize(const ConfigFile& config, std::string_view key);

// Adds the remedy that every refusal of a format has.
[[noreturn]] void Refuse(const ConfigFile& config, std::string_view key, std::string_view reason);

}  // namespace waybill::formats
