#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "device/device.h"

namespace waybill {

struct QuantizeOptions {
  std::filesystem::path model;
  std::filesystem::path output;  // Must be absent or empty.
  std::string quantization;      // Both as ParseQuantization() takes them.
  int quant_group_size = 0;
  uint64_t shard_bytes = 0;
};

// Writes a checkpoint that loads to the very weights that quantizing `model` at load would give,
// with its draft layer if it has one. Holds one matrix at a time, and shows progress on stderr.
// Returns the bytes of the tensors. Throws Error, and then leaves no file behind.
uint64_t WriteQuantized(const QuantizeOptions& options, Device& device);

}  // namespace waybill
