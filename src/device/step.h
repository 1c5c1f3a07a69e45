// One step: a ragged batch of ranges. Prefill is a long range and decoding a range of one.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "device/exchange.h"
#include "device/sampling.h"
#include "image/image.h"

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

constexpr int kMaxDrafts = 5;

// The draft layer pairs position t's state with token t + 1, and caches the result in slot t + 1.
// A slot then depends on no later token, so the draft's K and V can live in the target's pages.
// This names that next token: one that is known, or else the one that a draw of this step yields.
struct Successor {
  TokenId token = kNoToken;
  int32_t draw = -1;
};

// Asks for drafts of the tokens after those that this step gives a sequence. Its range ends with
// `verified` earlier drafts, and its last verified + 1 rows have one draw each, in order. A draft
// is accepted if the draw before it yields it and all before it are. New drafts are drawn as the
// last accepted row's token is, with the noise of their own positions.
struct Proposal {
  int32_t range = 0;
  int32_t first_draw = 0;
  int32_t verified = 0;
  uint64_t noise_stream = 0;  // From NoiseStream().
};

// Where a row stands for RoPE. After an image, that is no longer its place in the sequence.
struct RopePosition {
  int32_t time = 0, height = 0, width = 0;

  constexpr int32_t ForPair(int pair, int spatial_pairs) const {
    if (pair >= spatial_pairs) return time;
    return pair % 2 == 0 ? height : width;
  }
};

// Consecutive rows that start from an image's features, in place of their tokens' embeddings.
struct ImageRows {
  const Image* image = nullptr;
  int32_t first_cell = 0;
  Slice rows;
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

  // With a draft layer, every row has a successor and each range's pages reach one position past
  // its end: `drafts` positions, if it has a proposal. They must lie within the context.
  std::vector<Successor> successors;
  std::vector<Proposal> proposals;  // At most one for each range.
  int drafts = 0;                   // For each proposal; 0 if there is none.

  // With an exchange: every rank's load, by rank. All run the most drafts that any has, with no
  // rows where they have no more. An idle rank's step is otherwise empty.
  std::vector<RankLoad> loads;

  // With a vision tower, every row has a position.
  std::vector<RopePosition> positions;
  std::vector<ImageRows> images;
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
  int drafts = 0;
  int image_cells = 0;  // Of one image. 0 without a vision tower.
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
  std::span<const TokenId> drafts;   // [proposal][draft]. Where a draw fails, some valid token.
  std::array<int64_t, 2> sent_bytes = {};  // To other ranks, in each stage, replies included.
};

}  // namespace waybill
