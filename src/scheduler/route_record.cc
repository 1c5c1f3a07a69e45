#include "scheduler/route_record.h"

#include <algorithm>
#include <utility>

namespace waybill {

void RouteRecord::Record(int first_position, std::span<const ExpertId> rows) {
  const size_t block_size = kPageTokens * row_size();
  const size_t known =
      blocks_.size() * block_size + open_block_.size() - first_position * row_size();
  rows = rows.subspan(std::min(known, rows.size()));
  while (!rows.empty()) {
    const auto part = rows.first(std::min(block_size - open_block_.size(), rows.size()));
    rows = rows.subspan(part.size());
    open_block_.reserve(block_size);
    open_block_.insert(open_block_.end(), part.begin(), part.end());
    if (open_block_.size() == block_size) {
      blocks_.push_back(std::make_shared<RouteBlock>(RouteBlock{std::exchange(open_block_, {})}));
    }
  }
}

void RouteRecord::RecordPage(int page, const std::shared_ptr<const RouteBlock>& block) {
  if (moe_layers_ == 0) return;
  if (page == std::ssize(blocks_) && open_block_.empty()) {
    blocks_.push_back(block);
  } else {
    Record(page * kPageTokens, block->ids);
  }
}

void RouteRecord::RecordPrefix(const RouteRecord& other, int positions) {
  if (moe_layers_ == 0) return;
  const int pages = positions / kPageTokens;
  for (int page = 0; page < pages; ++page) RecordPage(page, other.blocks_[page]);
  Record(pages * kPageTokens, other.TailOf(positions));
}

std::shared_ptr<const RouteBlock> RouteRecord::Block(int page) const {
  return moe_layers_ == 0 ? nullptr : blocks_[page];
}

Trace RouteRecord::ToTrace(int positions) const {
  Trace trace(moe_layers_, top_k_);
  for (int page = 0; page < positions / kPageTokens; ++page) trace.Share(blocks_[page]);
  trace.Append(TailOf(positions));
  return trace;
}

std::span<const ExpertId> RouteRecord::TailOf(int positions) const {
  const int page = positions / kPageTokens;
  const std::span ids(page < std::ssize(blocks_) ? blocks_[page]->ids : open_block_);
  return ids.first(positions % kPageTokens * row_size());
}

}  // namespace waybill
