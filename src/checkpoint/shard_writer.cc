#include "checkpoint/shard_writer.h"

#include <fmt/format.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "base/arithmetic.h"
#include "base/errors.h"
#include "base/files.h"

namespace waybill {

ShardWriter::ShardWriter(std::filesystem::path folder, std::vector<PlannedTensor> tensors,
                         uint64_t shard_bytes)
    : folder_(std::move(folder)), tensors_(std::move(tensors)) {
  constexpr size_t kMostInShard = 50'000;  // Keeps a header well within what readers accept.
  uint64_t filled = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    total_bytes_ += tensors_[i].bytes();
    filled += tensors_[i].bytes();
    if (i > 0 && filled <= shard_bytes && i - starts_.back() < kMostInShard) continue;
    starts_.push_back(i);
    filled = tensors_[i].bytes();
  }
  starts_.push_back(tensors_.size());
}

void ShardWriter::Write(std::span<const std::byte> bytes) {
  if (next_ == starts_[shard_]) StartShard();
  stream_.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  CheckStream();
  if (++next_ < starts_[shard_ + 1]) return;
  stream_.close();
  CheckStream();
  ++shard_;
  if (next_ == tensors_.size()) WriteIndex();
}

std::string ShardWriter::ShardName(size_t shard) const {
  return fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, starts_.size() - 1);
}

void ShardWriter::StartShard() {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (size_t i = next_; i < starts_[shard_ + 1]; ++i) {
    const PlannedTensor& tensor = tensors_[i];
    header[tensor.name] = {{"dtype", NameOf(tensor.type)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  const uint64_t length = RoundUp(text.size(), sizeof length);
  text.resize(length, ' ');
  stream_.open(folder_ / ShardName(shard_), std::ios::binary);
  stream_.write(reinterpret_cast<const char*>(&length), sizeof length) << text;
}

void ShardWriter::WriteIndex() const {
  nlohmann::json index;
  for (size_t i = 0, shard = 0; i < tensors_.size(); ++i) {
    if (i == starts_[shard + 1]) ++shard;
    index["weight_map"][tensors_[i].name] = ShardName(shard);
  }
  index["metadata"]["total_size"] = total_bytes_;
  WriteFile(folder_ / kIndexFile, index.dump(2) + '\n');
}

void ShardWriter::CheckStream() const {
  if (stream_) return;
  const std::error_code cause(errno, std::generic_category());
  throw FileError(fmt::format("cannot write {} ({}); make room, or choose another folder",
                              (folder_ / ShardName(shard_)).string(), cause.message()));
}

}  // namespace waybill
