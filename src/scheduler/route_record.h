#pragma once

#include <memory>
#include <span>

#include "replay/trace.h"

namespace waybill {

// A trace that is written by position. The first word on a position is final, so a recomputation
// changes nothing.
class RouteRecord {
 public:
  // With no MoE layers, nothing is recorded and every block is null.
  RouteRecord(size_t moe_layers, size_t top_k)
      : trace_(moe_layers == 0 ? Trace() : Trace(moe_layers, top_k)) {}

  // Each of these three skips the positions that are recorded already, and requires all before.
  void Record(int first_position, std::span<const ExpertId> rows);
  void RecordPage(int page, const std::shared_ptr<const RouteBlock>& block);
  void RecordPrefix(const RouteRecord& other, int positions);

  // Makes room for that many positions in all.
  void Prepare(int positions);

  // Requires that the whole page is recorded.
  std::shared_ptr<const RouteBlock> Block(int page) const;
  // Leaves the record empty.
  Trace TakePrefix(int positions);

 private:
  bool records() const { return trace_.moe_layers() > 0; }

  Trace trace_;
};

}  // namespace waybill
