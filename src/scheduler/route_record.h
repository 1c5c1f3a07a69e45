#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/ids.h"
#include "cache/route_block.h"
#include "replay/trace.h"

namespace waybill {

// The routes of a sequence's positions, page by page. The first word on a position is final, so a
// recomputation changes nothing.
class RouteRecord {
 public:
  // With no MoE layers, nothing is recorded and every block is null.
  RouteRecord(int moe_layers, int top_k) : moe_layers_(moe_layers), top_k_(top_k) {}

  // Each of these three skips the positions that are recorded already, and requires all before.
  void Record(int first_position, std::span<const ExpertId> rows);
  void RecordPage(int page, const std::shared_ptr<const RouteBlock>& block);
  void RecordPrefix(const RouteRecord& other, int positions);

  // Requires that the whole page is recorded.
  std::shared_ptr<const RouteBlock> Block(int page) const;
  // Shares the full blocks.
  Trace ToTrace(int positions) const;

 private:
  size_t row_size() const { return static_cast<size_t>(moe_layers_) * top_k_; }
  // Those of the first `positions` that follow their last full page.
  std::span<const ExpertId> TailOf(int positions) const;

  int moe_layers_;
  int top_k_;
  std::vector<std::shared_ptr<const RouteBlock>> blocks_;
  std::vector<ExpertId> open_block_;
};

}  // namespace waybill
