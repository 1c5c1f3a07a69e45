// How a GEMM is cut into tiles, and how a block's shared memory is divided.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/layout.h"

namespace waybill::cuda {

// Weights are wgmma's 64-row operand and tokens its other, whose width can be as little as 8.
enum class TileKind : uint8_t {
  // One panel. Spreads few tokens' weights over many SMs, and shares an SM with other kernels.
  kShort,
  // A panel for each of two warpgroups. With 256 tokens, each expansion of int4 serves twice.
  kMedium,
  // Two panels each, which loads the fewest bytes. Any more, and the sums would not fit.
  kTall,
  // The same with the operands swapped, for weights scaled by blocks: a thread's sums then have
  // few distinct scales.
  kTurned,
};

constexpr int TileWarpgroups(TileKind tile) { return tile == TileKind::kShort ? 1 : 2; }

constexpr int TilePanels(TileKind tile) {
  return tile == TileKind::kShort ? 1 : (tile == TileKind::kMedium ? 2 : 4);
}

// The last two kinds are compiled only for the schemes whose speed matters most.
constexpr bool HasTile(TileKind tile, const Scheme& scheme) {
  if (tile == TileKind::kShort || tile == TileKind::kTall) return true;
  if (scheme.activation != Element::kE4m3) return false;
  if (scheme.weight == Element::kE4m3) return scheme.activation_span == Span::kGroup;
  return tile == TileKind::kMedium && scheme.activation_span == Span::kRow;
}

// Four fifths of what such a tile loads are tokens. So two blocks may take neighbouring panels for
// the same tokens, and each load half of them for both. For other tiles that gains nothing.
constexpr bool MayPair(TileKind tile, const Scheme& scheme) {
  return tile == TileKind::kMedium && ExpandsWeights(scheme);
}

constexpr int MinTileTokens(TileKind tile) {
  return tile == TileKind::kShort ? 8 : (tile == TileKind::kTall ? 16 : 64);
}

constexpr int MaxTileTokens(TileKind tile, const Scheme& scheme) {
  if (tile == TileKind::kShort) return ExpandsWeights(scheme) ? 32 : 64;
  if (tile == TileKind::kMedium) return ExpandsWeights(scheme) ? 256 : 128;
  return WidensWeights(scheme) ? 64 : 128;
}

constexpr int kMaxGemmStages = 24;
constexpr int kStagedTokens = 64;  // That a warpgroup's epilogue transposes at once.

// The slabs of tokens that meet one block of weights.
constexpr int TokenSlabs(const Scheme& scheme) { return WidensWeights(scheme) ? 2 : 1; }

// Byte offsets in a stage, which starts with the weights' codes.
struct StageLayout {
  int weight_scales, token_scales, row_weights, tokens;
};

constexpr StageLayout LayOutStage(TileKind tile, const Scheme& scheme) {
  const int per_token = MaxTileTokens(tile, scheme) * static_cast<int>(sizeof(float));
  const int weight_scales = TilePanels(tile) * PanelCodeBytes(scheme.weight);
  const int token_scales = weight_scales + TilePanels(tile) * PanelScaleBytes(scheme.weight);
  // The swizzle is a function of the address, with a period of 1024.
  return {weight_scales, token_scales, token_scales + per_token,
          RoundUp(token_scales + 2 * per_token, 1024)};
}

struct MatrixIndex {
  int rows, first_row, first_share;  // A share is one tile's worth of a matrix's rows.
};

// Shared memory holds the stages, each warpgroup's staging area, and a MatrixIndex for each matrix.
struct Tiling {
  TileKind tile;
  int tokens;  // The most in a tile: a power of two.
  int blocks;
  int stages;
  int stage_bytes;
  int staging_bytes;
  int shared_bytes;
  int cluster = 1;  // Blocks.
  bool writes_next = false;

  constexpr int cluster_panels() const { return cluster * TilePanels(tile); }
};

Tiling ChooseTiling(const Gemm& gemm, int multiprocessors);

// One for each pair of types. They are compiled in several files, so that the build is parallel.
template <Element kWeight, Element kActivation>
void LaunchGemm(const Gemm& gemm, const Tiling& tiling, cudaStream_t stream);

}  // namespace waybill::cuda
