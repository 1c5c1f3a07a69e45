#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

#include "base/ids.h"

namespace waybill {

// A trace as read back from the local store, without its padding.
struct StoredTrace {
  std::vector<int> moe_layers;  // The number of each among all layers.
  int experts = 0;
  size_t top_k = 0;
  size_t rows = 0;
  std::vector<TokenId> tokens;  // One more than the rows.
  std::vector<ExpertId> ids;    // [row][moe_layer][top_k], each below `experts`.

  std::span<const ExpertId> Row(size_t row) const {
    return std::span(ids).subspan(row * moe_layers.size() * top_k, moe_layers.size() * top_k);
  }
  std::span<const ExpertId> Cell(size_t row, size_t moe_layer) const {
    return Row(row).subspan(moe_layer * top_k, top_k);
  }
  bool HasShapeOf(const StoredTrace& other) const {
    return moe_layers == other.moe_layers && experts == other.experts && top_k == other.top_k;
  }
};

// Whether `path` is a whole store, and not the folder of one trace.
bool IsStore(const std::filesystem::path& path);

// The folders of a store's traces in the order of their keys, or else `path` itself. Throws
// FileError for an empty store.
std::vector<std::filesystem::path> TraceFolders(const std::filesystem::path& path);

// `folder` is <store>/<key>. Throws FileError.
StoredTrace ReadStoredTrace(const std::filesystem::path& folder);

}  // namespace waybill
