#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/ids.h"
#include "cache/route_block.h"

namespace waybill {

// The experts that one sequence's committed tokens went to, as [token][moe_layer][top_k].
// Append-only, so that no rejected draft or recomputation can alter what the trainer will see.
// Whole pages are shared and immutable: a copy costs a pointer for each, and under one page of ids.
// Not thread-safe, but a copy may go to another thread.
class Trace {
 public:
  // Records nothing and has no rows: the trace of a dense model.
  Trace() = default;
  // Throws std::invalid_argument if either count is zero.
  Trace(size_t moe_layers, size_t top_k);

  // Allocates and touches the memory for that many rows in all, so that Append() need not.
  void Reserve(size_t rows);
  // Copies one row per token. Requires whole rows: a multiple of moe_layers * top_k ids.
  void Append(std::span<const ExpertId> rows);
  // Takes a cached page's rows without copying. Requires that the trace ends on a page boundary.
  void Share(std::shared_ptr<const RouteBlock> block);
  // Moves out the first `rows` rows, without touching the pages that hold them: a copy's cache miss
  // on each would be most of what a long trace costs the step thread. Requires rows <= rows().
  Trace TakePrefix(size_t rows) &&;

  size_t moe_layers() const { return moe_layers_; }
  size_t top_k() const { return top_k_; }
  size_t rows() const;
  // One for each full page, in order.
  std::span<const std::shared_ptr<const RouteBlock>> blocks() const { return blocks_; }

  // [moe_layer][top_k], valid until the trace changes. Requires row < rows().
  std::span<const ExpertId> Row(size_t row) const;
  // Logical ids, whichever rank ran the expert. Linear in the length: call it off the step thread.
  std::vector<ExpertId> Flatten() const;

  // Compares ids, not where they are held.
  bool operator==(const Trace& other) const;

 private:
  size_t row_ids() const { return moe_layers_ * top_k_; }

  size_t moe_layers_ = 0;
  size_t top_k_ = 0;
  std::vector<std::shared_ptr<const RouteBlock>> blocks_;
  std::vector<ExpertId> tail_;  // The rows after the last full page.
  std::vector<std::vector<ExpertId>> spare_tails_;
};

// Throws Error, naming the first bad cell, unless each holds distinct ids below `experts`.
void CheckRoutes(const Trace& trace, int experts);

}  // namespace waybill
