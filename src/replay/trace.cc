#include "replay/trace.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/errors.h"

namespace waybill {

Trace::Trace(size_t moe_layers, size_t top_k) : moe_layers_(moe_layers), top_k_(top_k) {
  if (row_ids() == 0) throw std::invalid_argument("a trace needs a MoE layer and an expert in it");
}

void Trace::Reserve(size_t rows) {
  const size_t begun = blocks_.size() + (tail_.empty() ? 0 : 1);
  while ((begun + spare_tails_.size()) * kPageTokens < rows) {
    spare_tails_.emplace_back(kPageTokens * row_ids()).clear();
  }
}

void Trace::Append(std::span<const ExpertId> rows) {
  const size_t block_ids = kPageTokens * row_ids();
  if (block_ids == 0) return;
  while (!rows.empty()) {
    const auto part = rows.first(std::min(rows.size(), block_ids - tail_.size()));
    rows = rows.subspan(part.size());
    if (tail_.empty() && !spare_tails_.empty()) {
      tail_ = std::move(spare_tails_.back());
      spare_tails_.pop_back();
    }
    tail_.reserve(block_ids);
    tail_.insert(tail_.end(), part.begin(), part.end());
    if (tail_.size() < block_ids) return;
    blocks_.push_back(std::make_shared<const RouteBlock>(std::exchange(tail_, {})));
  }
}

void Trace::Share(std::shared_ptr<const RouteBlock> block) {
  if (row_ids() > 0) blocks_.push_back(std::move(block));
}

Trace Trace::TakePrefix(size_t rows) && {
  const size_t pages = rows / kPageTokens;
  if (pages < blocks_.size()) tail_ = blocks_[pages]->ids;
  tail_.resize(rows % kPageTokens * row_ids());
  blocks_.resize(pages);
  return std::move(*this);
}

size_t Trace::rows() const {
  return blocks_.size() * kPageTokens + (tail_.empty() ? 0 : tail_.size() / row_ids());
}

std::span<const ExpertId> Trace::Row(size_t row) const {
  const size_t page = row / kPageTokens;
  const std::vector<ExpertId>& ids = page < blocks_.size() ? blocks_[page]->ids : tail_;
  return std::span(ids).subspan(row % kPageTokens * row_ids(), row_ids());
}

std::vector<ExpertId> Trace::Flatten() const {
  std::vector<ExpertId> ids;
  ids.reserve(rows() * row_ids());
  for (const auto& block : blocks_) ids.insert(ids.end(), block->ids.begin(), block->ids.end());
  ids.insert(ids.end(), tail_.begin(), tail_.end());
  return ids;
}

bool Trace::operator==(const Trace& other) const {
  return moe_layers_ == other.moe_layers_ && top_k_ == other.top_k_ && tail_ == other.tail_ &&
         std::ranges::equal(blocks_, other.blocks_,
                            [](const auto& a, const auto& b) { return a->ids == b->ids; });
}

void CheckRoutes(const Trace& trace, int experts) {
  std::vector<size_t> last_cell(experts);  // Where each expert was last seen; cells count from 1.
  size_t cell_number = 0;
  for (size_t row = 0, rows = trace.rows(); row < rows; ++row) {
    const std::span<const ExpertId> ids = trace.Row(row);
    for (size_t layer = 0; layer < trace.moe_layers(); ++layer) {
      const auto cell = ids.subspan(layer * trace.top_k(), trace.top_k());
      ++cell_number;
      for (const ExpertId id : cell) {
        if (id < experts && std::exchange(last_cell[id], cell_number) != cell_number) continue;
        throw Error(
            fmt::format("token {} has experts {} in MoE layer {}, not {} distinct ids below {}",
                        row, cell, layer, trace.top_k(), experts));
      }
    }
  }
}

}  // namespace waybill
