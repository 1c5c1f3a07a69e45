#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace waybill {

struct PlannedTensor {
  std::string name;
  StoredType type;
  std::vector<int64_t> shape;

  size_t bytes() const { return StoredTensor{type, shape}.bytes(); }
};

// Writes safetensors shards and their index, one tensor at a time, and keeps none in memory. Every
// method throws FileError.
class ShardWriter {
 public:
  // A shard's tensors take at most `shard_bytes`, unless it has only one.
  ShardWriter(std::filesystem::path folder, std::vector<PlannedTensor> tensors,
              uint64_t shard_bytes);

  // Takes the planned tensors in turn. After the last, the checkpoint is whole.
  void Write(std::span<const std::byte> bytes);

  uint64_t total_bytes() const { return total_bytes_; }

 private:
  std::string ShardName(size_t shard) const;
  void StartShard();
  void WriteIndex() const;
  void CheckStream() const;

  std::filesystem::path folder_;
  std::vector<PlannedTensor> tensors_;
  std::vector<size_t> starts_;  // Each shard's first tensor, then the number of tensors.
  uint64_t total_bytes_ = 0;
  size_t shard_ = 0;
  size_t next_ = 0;
  std::ofstream stream_;
};

}  // namespace waybill
