#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/open_file.h"

namespace waybill {

// Row-major values in a file, which stays open as long as any of its tensors lives.
struct StoredTensor {
  DType dtype = DType::kBf16;
  std::vector<int64_t> shape;
  std::shared_ptr<const OpenFile> file;
  uint64_t offset = 0;

  size_t elements() const;
  size_t bytes() const { return elements() * SizeOf(dtype); }

  // Elements [first, first + count) as a flat tensor, such as one expert of a fused one.
  StoredTensor Slice(size_t first, size_t count) const;

  // Copies bytes() bytes. Thread-safe. Throws FileError.
  void Read(std::byte* destination) const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// Reads one file's header, and checks that its tensors are floats that fill the rest exactly.
// Throws FileError.
StoredTensors OpenSafetensors(const std::filesystem::path& path);
StoredTensors OpenSafetensors(const std::shared_ptr<const OpenFile>& file);

// The tensors of model.safetensors or, without it, of the shards that model.safetensors.index.json
// lists. No other file counts. Throws FileError.
StoredTensors OpenCheckpoint(const std::filesystem::path& folder);

}  // namespace waybill
