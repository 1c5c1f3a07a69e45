#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/open_file.h"

namespace waybill {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// The floats come first, in the order of DType.
enum class StoredType : uint8_t { kF32, kF16, kBf16, kE4m3, kInt8, kUint8, kInt32, kInt64 };

constexpr StoredType StoredTypeOf(DType dtype) { return static_cast<StoredType>(dtype); }

// As a header spells it.
std::string_view NameOf(StoredType type);

// Some of the `all` equal rows that a tensor is taken to have.
struct RowRange {
  size_t all = 1;
  size_t first = 0;
  size_t count = 0;
  bool transposed = false;  // They are stored as columns.
};

// Row-major values in a file, which stays open as long as any of its tensors lives.
struct StoredTensor {
  StoredType type = StoredType::kBf16;
  std::vector<int64_t> shape;
  std::shared_ptr<const OpenFile> file;
  uint64_t offset = 0;

  // Empty for codes and integers.
  std::optional<DType> dtype() const;
  size_t elements() const;
  size_t bytes() const;

  // Both are thread-safe, and throw FileError. The second requires a dtype().
  void ReadRows(const RowRange& rows, std::byte* destination) const;
  std::vector<float> ReadFloats() const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// Reads one file's header, and checks that its tensors fill the rest exactly.
// Throws FileError.
StoredTensors OpenSafetensors(const std::filesystem::path& path);
StoredTensors OpenSafetensors(const std::shared_ptr<const OpenFile>& file);

// The tensors of model.safetensors or, without it, of the shards that model.safetensors.index.json
// lists. No other file counts. Throws FileError.
StoredTensors OpenCheckpoint(const std::filesystem::path& folder);

}  // namespace waybill
