#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>

#include "device/device.h"
#include "model/config.h"
#include "model/decoder_weights.h"
#include "model/weight_table.h"

namespace waybill {

// What a Decoder allocates. Requires that the device supports the shape.
size_t WeightBytes(const Sizing& device, const ModelConfig& config);

// The one decoder of every family, with its weights. Must not outlive its device.
class Decoder {
 public:
  // All weights start as zeros. Throws ConfigError if memory is short.
  Decoder(Device& device, const ModelConfig& config);

  // Quantizes the folder's safetensors into place. Throws FileError: before any weight is written
  // if a file, name or shape is wrong, and part-way if a value is not finite or a file changes.
  // A draft layer's tensors come from `draft_folder`, if one is given.
  void Load(const std::filesystem::path& folder, const std::filesystem::path& draft_folder = {});

  // For --load-format dummy: the same random weights every time, on every back end. The
  // target's are the same with and without a draft layer.
  void Randomize();

  // The Pass of every step. With a draft layer, each step must name its rows' successors.
  void Forward(Operations& operations) const;
  // Gives the executor the vision tower, if there is one. See Executor::BindTower().
  void BindTower(Executor& executor) const;

  // For updates, and for releasing memory.
  Arena& arena() const { return *arena_; }
  const WeightTable& table() const { return table_; }

  // For passes and estimates of one's own.
  const DecoderWeights& weights() const { return weights_; }

 private:
  Device& device_;
  std::unique_ptr<Arena> arena_;
  DecoderWeights weights_;
  WeightTable table_;
};

}  // namespace waybill
