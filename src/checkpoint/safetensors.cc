#include "checkpoint/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/presence.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// Room for 200,000 tensors. It bounds what parsing a header can allocate.
constexpr uint64_t kMaxHeaderBytes = 32 << 20;

struct TypeInfo {
  std::string_view name;
  size_t size;
};

// In the order of StoredType.
constexpr std::array<TypeInfo, 8> kTypes = {{{"F32", 4},
                                             {"F16", 2},
                                             {"BF16", 2},
                                             {"F8_E4M3", 1},
                                             {"I8", 1},
                                             {"U8", 1},
                                             {"I32", 4},
                                             {"I64", 8}}};

size_t SizeOf(StoredType type) { return kTypes[static_cast<size_t>(type)].size; }

// Copies a band of a stored matrix, whose rows are `width` elements long, into as many columns of
// one whose rows are `stride` elements long.
template <size_t kSize>
void Transpose(std::span<const std::byte> band, size_t width, std::byte* to, size_t stride) {
  const size_t height = band.size() / kSize / width;
  for (size_t column = 0; column < width; ++column) {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(to + (column * stride + row) * kSize, &band[(row * width + column) * kSize],
                  kSize);
    }
  }
}

[[noreturn]] void RefuseBroken(const OpenFile& file, std::string_view fault) {
  throw FileError(fmt::format("{} is not a whole safetensors file: {}; download or save it again",
                              file.path().string(), fault));
}

uint64_t ReadHeaderLength(const OpenFile& file) {
  std::string start(std::min<uint64_t>(file.size(), 64), '\0');
  file.Read(0, std::as_writable_bytes(std::span(start)));
  RefuseLfsPointer(file.path(), start);
  uint64_t length = 0;
  if (start.size() < sizeof length) RefuseBroken(file, fmt::format("it has {} bytes", file.size()));
  std::memcpy(&length, start.data(), sizeof length);
  if (length > std::min(kMaxHeaderBytes, file.size() - sizeof length)) {
    RefuseBroken(file, fmt::format("it has {} bytes and claims a header of {} (the limit is {})",
                                   file.size(), length, kMaxHeaderBytes));
  }
  return length;
}

json ReadHeader(const OpenFile& file, uint64_t length) {
  std::string text(length, '\0');
  file.Read(sizeof length, std::as_writable_bytes(std::span(text)));
  json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) RefuseBroken(file, "its header is not a JSON object");
  header.erase("__metadata__");
  return header;
}

std::optional<std::vector<int64_t>> ReadCounts(const json& entry, std::string_view key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const json& count : *list) {
    if (!count.is_number_unsigned() || count.get<int64_t>() < 0) return std::nullopt;
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

StoredType ParseType(const OpenFile& file, std::string_view name, std::string_view type) {
  if (type == "U16") return StoredType::kBf16;  // Paddle's way through NumPy, which has no bf16.
  const auto* known = std::ranges::find(kTypes, type, &TypeInfo::name);
  if (known != kTypes.end()) return static_cast<StoredType>(known - kTypes.begin());
  throw FileError(fmt::format(
      "{}: the tensor {:.200?} has the type {:.40?}, which waybill does not read; use the model's "
      "BF16, F16 or F32 checkpoint, with --quantization",
      file.path().string(), name, type));
}

StoredTensor ParseTensor(const std::shared_ptr<const OpenFile>& file, uint64_t data_start,
                         std::string_view name, const json& entry) {
  const auto dtype = entry.find("dtype");
  const auto shape = ReadCounts(entry, "shape");
  const auto offsets = ReadCounts(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !offsets || offsets->size() != 2) {
    RefuseBroken(*file, fmt::format("{:.200?} lacks a valid dtype, shape or data_offsets", name));
  }
  StoredTensor tensor = {ParseType(*file, name, dtype->get<std::string>()), *shape, file,
                         data_start + offsets->front()};
  std::optional<size_t> bytes = SizeOf(tensor.type);
  for (const int64_t size : *shape) bytes = bytes ? CheckedProduct(*bytes, size) : bytes;
  if (!bytes || !std::cmp_equal(*bytes, offsets->back() - offsets->front())) {
    RefuseBroken(*file, fmt::format("the shape of {:.200?} does not match its data_offsets", name));
  }
  return tensor;
}

void CheckTiling(const OpenFile& file, uint64_t data_start, const StoredTensors& tensors) {
  std::vector<std::pair<uint64_t, uint64_t>> extents;
  for (const auto& [name, tensor] : tensors) extents.emplace_back(tensor.offset, tensor.bytes());
  std::ranges::sort(extents);
  uint64_t end = data_start;
  for (const auto& [offset, bytes] : extents) {
    if (offset != end) RefuseBroken(file, "its tensors overlap or leave a gap");
    end += bytes;
  }
  if (end == file.size()) return;
  RefuseBroken(file, fmt::format("it has {} bytes, but its header describes {}", file.size(), end));
}

// A link in the folder may lead out of it, as in the hub's cache, but a name in the index may not.
bool StaysInFolder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::find(path, fs::path("..")) == path.end();
}

// For each shard, the tensors that the index expects of it.
std::map<std::string, std::vector<std::string>> ReadIndex(const fs::path& path) {
  const json index = ReadJsonFile(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    throw FileError(fmt::format("{} has no weight_map; download it again", path.string()));
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [name, shard] : map->items()) {
    if (!shard.is_string() || !StaysInFolder(shard.get<std::string>())) {
      throw FileError(fmt::format("{}: weight_map must give {:.200?} a file in the model's folder",
                                  path.string(), name));
    }
    shards[shard.get<std::string>()].push_back(name);
  }
  return shards;
}

StoredTensors OpenShards(const fs::path& folder) {
  StoredTensors tensors;
  for (const auto& [shard, names] : ReadIndex(folder / kIndexFile)) {
    const fs::path path = folder / shard;
    if (!IsPresent(path)) {
      throw FileError(
          fmt::format("{} is absent, but {} lists it; download it", path.string(), kIndexFile));
    }
    StoredTensors held = OpenSafetensors(path);
    for (const std::string& name : names) {
      if (!held.contains(name)) {
        throw FileError(
            fmt::format("{} lacks {:.200?}, which {} places there; download both files again",
                        path.string(), name, kIndexFile));
      }
      tensors.erase(name);  // Of two copies, the one that the index names counts.
    }
    tensors.merge(held);
  }
  return tensors;
}

}  // namespace

std::string_view NameOf(StoredType type) { return kTypes[static_cast<size_t>(type)].name; }

std::optional<DType> StoredTensor::dtype() const {
  return type <= StoredType::kBf16 ? std::optional(static_cast<DType>(type)) : std::nullopt;
}

size_t StoredTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<size_t>());
}

size_t StoredTensor::bytes() const { return elements() * SizeOf(type); }

void StoredTensor::ReadRows(const RowRange& rows, std::byte* destination) const {
  const size_t size = SizeOf(type);
  const size_t length = elements() / rows.all;
  if (!rows.transposed) {
    file->Read(offset + rows.first * length * size, {destination, rows.count * length * size});
    return;
  }
  constexpr size_t kBand = 64;  // Stored rows, whose elements then fill whole cache lines.
  const auto transpose = size == 1 ? Transpose<1> : (size == 2 ? Transpose<2> : Transpose<4>);
  const size_t piece = rows.count * size;
  std::vector<std::byte> band;
  for (size_t first = 0; first < length; first += kBand) {
    band.resize(std::min(kBand, length - first) * piece);
    for (size_t i = 0; i * piece < band.size(); ++i) {
      file->Read(offset + ((first + i) * rows.all + rows.first) * size, {&band[i * piece], piece});
    }
    transpose(band, rows.count, destination + first * size, length);
  }
}

std::vector<float> StoredTensor::ReadFloats() const {
  std::vector<std::byte> stored(bytes());
  ReadRows({.count = 1}, stored.data());
  const DType known = dtype().value();
  std::vector<float> values(elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = LoadAsFloat(known, stored.data(), i);
  return values;
}

StoredTensors OpenSafetensors(const fs::path& path) {
  return OpenSafetensors(std::make_shared<const OpenFile>(path));
}

StoredTensors OpenSafetensors(const std::shared_ptr<const OpenFile>& file) {
  const uint64_t length = ReadHeaderLength(*file);
  const uint64_t data_start = sizeof length + length;
  const json header = ReadHeader(*file, length);
  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    tensors.emplace(name, ParseTensor(file, data_start, name, entry));
  }
  CheckTiling(*file, data_start, tensors);
  return tensors;
}

StoredTensors OpenCheckpoint(const fs::path& folder) {
  if (IsPresent(folder / kSingleFile)) return OpenSafetensors(folder / kSingleFile);
  if (IsPresent(folder / kIndexFile)) return OpenShards(folder);
  throw FileError(fmt::format(
      "{} has neither {} nor {}; download the weights, convert other formats with transformers' "
      "save_pretrained(), or pass --load-format dummy for random ones",
      folder.string(), kSingleFile, kIndexFile));
}

}  // namespace waybill
