#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "model/decoder.h"
#include "model/tensor_batch.h"

namespace waybill {

// New values for some of a decoder's weights, packed as they are at start-up. The decoder and its
// device must outlive it.
class WeightUpdate {
 public:
  // With `staging`, an arena as large as the decoder's, nothing changes before Commit(). Without
  // it, values are written in place.
  WeightUpdate(const Decoder& decoder, Device& device, std::unique_ptr<Arena> staging);

  bool in_place() const { return !staging_; }

  // These throw FileError or RequestError: before any weight is written if a name, a shape or a
  // place is wrong, and part-way if a value is not finite or a file changes.
  void PutCheckpoint(const std::filesystem::path& folder);
  void Put(StoredTensors tensors);
  void Put(const TensorBatch& batch);

  // By slot. The same on every rank, whichever experts it holds.
  const std::vector<bool>& filled() const { return filled_; }

  void Commit();

 private:
  struct OnDevice {
    const TensorEntry* entry;
    DeviceValues values;
  };

  // Null for a tensor that has no use here.
  const TensorEntry* Find(const std::string& name, std::span<const int64_t> shape) const;
  void Pack(const OnDevice& tensor);

  const Decoder& decoder_;
  Device& device_;
  const std::unique_ptr<Arena> staging_;
  const WeightTable table_;  // Of the arena that is written.
  std::map<std::string_view, const TensorEntry*> entries_;
  std::vector<bool> filled_;
};

// The published names of the slots that are set.
std::vector<std::string> TensorNames(const WeightTable& table, const std::vector<bool>& slots);

}  // namespace waybill
