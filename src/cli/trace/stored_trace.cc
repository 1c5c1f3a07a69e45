#include "cli/trace/stored_trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

#include "base/arithmetic.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/json_integer.h"
#include "replay/pdtensor.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

constexpr std::array kIdTypes = {IdType{"int32", "<i4", 4}, IdType{"uint8", "|u1", 1},
                                 IdType{"uint16", "<u2", 2}};

// The ids of a file that must hold an array of exactly this shape and type.
std::string ReadArray(const fs::path& file, const std::vector<size_t>& shape, const IdType& type) {
  size_t size = type.bytes;
  for (const size_t extent : shape) size = CheckedProduct(size, extent).value_or(SIZE_MAX);
  const std::string header = PdtensorHeader(shape, type);
  const std::string bytes = ReadTextFile(file);
  if (size > kMaxPdtensorBytes || !bytes.starts_with(header) ||
      bytes.size() != header.size() + size + kPdtensorFooter.size()) {
    throw FileError(fmt::format("{} is not the array that its record describes", file.string()));
  }
  return bytes.substr(header.size(), size);
}

std::vector<int> IntegersOf(const nlohmann::json& list) {
  std::vector<int> numbers;
  for (const nlohmann::json& value : list.get_ref<const nlohmann::json::array_t&>()) {
    numbers.push_back(IntegerOf<int>(value));
  }
  return numbers;
}

StoredTrace Read(const fs::path& folder, const nlohmann::json& record) {
  if (IntegerOf<int>(record.at("format_version")) != 1) {
    throw FileError(fmt::format("{} has a newer format; update waybill", folder.string()));
  }
  if (record.contains("debug_mode")) {
    throw FileError(fmt::format("{} holds positions, not experts; record it without debug_mode",
                                folder.string()));
  }
  StoredTrace trace{.moe_layers = IntegersOf(record.at("moe_layers")),
                    .experts = IntegerOf<int>(record.at("num_experts")),
                    .top_k = IntegerOf<size_t>(record.at("top_k")),
                    .rows = IntegerOf<size_t>(record.at("rows")),
                    .tokens = IntegersOf(record.at("token_ids"))};
  const size_t layers = trace.moe_layers.size();
  const auto stored_rows = IntegerOf<size_t>(record.at("stored_rows"));
  const auto* type =
      std::ranges::find(kIdTypes, record.at("dtype").get<std::string>(), &IdType::name);
  if (type == kIdTypes.end() || layers == 0 || trace.rows > stored_rows || trace.tokens.empty() ||
      trace.tokens.size() - 1 != trace.rows || trace.experts < 1 ||
      trace.experts > std::numeric_limits<ExpertId>::max() || trace.top_k == 0 ||
      trace.top_k > static_cast<size_t>(trace.experts)) {
    throw FileError(fmt::format("the record of {} contradicts itself", folder.string()));
  }

  std::string stored;  // [moe_layer][stored_row][top_k]
  if (record.at("fused").get<bool>()) {
    stored = ReadArray(folder / (folder.filename().string() + ".pdtensor"),
                       {layers, stored_rows, trace.top_k}, *type);
  } else {
    for (size_t layer = 0; layer < layers; ++layer) {
      stored += ReadArray(folder / fmt::format("layer_{}.pdtensor", layer),
                          {stored_rows, trace.top_k}, *type);
    }
  }
  for (size_t row = 0; row < trace.rows; ++row) {
    for (size_t layer = 0; layer < layers; ++layer) {
      const size_t first = (layer * stored_rows + row) * trace.top_k;
      for (size_t at = first; at < first + trace.top_k; ++at) {
        uint32_t id = 0;
        std::memcpy(&id, &stored[at * type->bytes], type->bytes);
        if (id >= static_cast<uint32_t>(trace.experts)) {
          throw FileError(fmt::format("row {} of {} names expert {}, but there are {}", row,
                                      folder.string(), id, trace.experts));
        }
        trace.ids.push_back(static_cast<ExpertId>(id));
      }
    }
  }
  return trace;
}

}  // namespace

bool IsStore(const fs::path& path) { return fs::is_directory(path / ".meta"); }

std::vector<fs::path> TraceFolders(const fs::path& path) {
  if (!IsStore(path)) return {path};
  std::vector<fs::path> folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(path / ".meta")) {
    // A trainer may have removed a trace that it has used, and left the record.
    const fs::path folder = path / entry.path().stem();
    if (entry.path().extension() == ".json" && fs::exists(folder)) folders.push_back(folder);
  }
  if (folders.empty()) throw FileError(fmt::format("the store {} is empty", path.string()));
  std::ranges::sort(folders);
  return folders;
}

StoredTrace ReadStoredTrace(const fs::path& folder) {
  const fs::path resolved = fs::weakly_canonical(fs::absolute(folder));
  const fs::path record =
      resolved.parent_path() / ".meta" / (resolved.filename().string() + ".json");
  if (!fs::is_directory(resolved) || !fs::exists(record)) {
    throw FileError(fmt::format(
        "{} is not a stored trace; name a folder <local_store_dir>/<key> that waybill wrote",
        folder.string()));
  }
  const auto malformed = [&](const std::exception& error) {
    return FileError(fmt::format("{} is not a trace's record: {}", record.string(), error.what()));
  };
  try {
    return Read(resolved, ReadJsonFile(record));
  } catch (const nlohmann::json::exception& error) {
    throw malformed(error);
  } catch (const JsonIntegerError& error) {
    throw malformed(error);
  }
}

}  // namespace waybill
