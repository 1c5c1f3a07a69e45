// One step: a ragged batch of ranges. Prefill is a long range and decoding a range of one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "device/sampling.h"

namespace waybill {

// Consecutive positions of one sequence. Their K and V are written to its pages, and each attends
// to every position up to its own. Pages may hold anything beyond the range's end, NaN included.
struct Range {
  int32_t first_position = 0;
  int32_t count = 0;
  int32_t first_page = 0;  // Where in Step::pages the sequence's pages start, from position 0.
};

struct PageCopy {
  PageId from = 0;
  PageId to = 0;
};

// Rows are the ranges' positions, one range after another.
struct Step {
  // Made before anything else, in all layers. No page is both a source and a destination.
  std::vector<PageCopy> copies;
  std::vector<Range> ranges;
  std::vector<TokenId> tokens;  // One for each row.
  std::vector<PageId> pages;
  std::vector<Draw> draws;
  std::vector<LogitEdit> edits;
  std::vector<TokenId> probes;  // Tokens whose log-probabilities are wanted too.
};

// The most that one step may hold. Scratch memory is sized by these.
struct StepLimits {
  int rows = 0;
  int ranges = 0;   // Also bounds the copies.
  int context = 0;  // Positions of one sequence.
  int draws = 0;    // Also bounds the kept sets.
  int edits = 0;
  int probes = 0;
  int tops = 0;  // Of all draws together. One draw has at most kMaxTops, and the vocabulary.
};

constexpr int kMaxTops = 1024;

constexpr int KeptSetWords(int vocabulary) { return CeilDiv(vocabulary, 32); }

// Host memory that the device owns, valid until its next step.
struct StepResult {
  std::span<const DrawResult> draws;
  std::span<const TokenLogprob> tops;  // Each draw's by falling value, ties to the lower id.
  std::span<const float> probes;
  std::span<const uint32_t>
      kept_sets;                     // [set][KeptSetWords]; token t is bit t % 32 of word t / 32.
  std::span<const ExpertId> routes;  // [row][moe_layer][top_k]
};

}  // namespace waybill
