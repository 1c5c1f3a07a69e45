#pragma once

#include "checkpoint/config_file.h"
#include "device/blocks.h"
#include "model/family.h"

namespace waybill {

// Positions beyond this have no exact fp32 value, which RoPE's angles need.
constexpr int kMaxContextLength = 1 << 24;

struct RopeConfig {
  Rope rope;
  int context_length = 0;  // max_position_embeddings, or more where YaRN extends it.
};

// The innermost object that sets `key`.
ConfigFile RopeHolderOf(const ConfigFile& file, std::string_view key);

// One for each pair of `width` elements.
std::vector<float> RopeFrequencies(double theta, int width);

// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`. Throws FileError.
RopeConfig ReadRopeConfig(const ConfigFile& file, const Family& family, int head_dim);

}  // namespace waybill
