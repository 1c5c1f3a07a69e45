#include "scheduler/route_record.h"

#include <utility>

#include "base/arithmetic.h"

namespace waybill {

void RouteRecord::Record(int first_position, std::span<const ExpertId> rows) {
  if (!records()) return;
  const size_t known = (trace_.rows() - first_position) * trace_.moe_layers() * trace_.top_k();
  if (known < rows.size()) trace_.Append(rows.subspan(known));
}

void RouteRecord::RecordPage(int page, const std::shared_ptr<const RouteBlock>& block) {
  if (!records()) return;
  if (trace_.rows() == Product(page, kPageTokens)) {
    trace_.Share(block);
  } else {
    Record(page * kPageTokens, block->ids);
  }
}

void RouteRecord::RecordPrefix(const RouteRecord& other, int positions) {
  if (!records()) return;
  const int pages = positions / kPageTokens;
  for (int page = 0; page < pages; ++page) RecordPage(page, other.Block(page));
  for (int row = pages * kPageTokens; row < positions; ++row) Record(row, other.trace_.Row(row));
}

void RouteRecord::Prepare(int positions) {
  if (records()) trace_.Reserve(positions);
}

std::shared_ptr<const RouteBlock> RouteRecord::Block(int page) const {
  return records() ? trace_.blocks()[page] : nullptr;
}

Trace RouteRecord::TakePrefix(int positions) {
  return records() ? std::exchange(trace_, {}).TakePrefix(positions) : Trace();
}

}  // namespace waybill
