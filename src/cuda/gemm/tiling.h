// How a GEMM is cut into tiles, and how a block's shared memory is divided.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/layout.h"

namespace waybill::cuda {

// Weights are wgmma's 64-row operand and tokens its other, whose width can be as little as 8.
struct TileShape {
  int warpgroups;
  int panels_each;

  constexpr int panels() const { return warpgroups * panels_each; }
  constexpr bool operator==(const TileShape&) const = default;
};

// Spreads few tokens' weights over many SMs, and is small enough to share an SM with other kernels.
constexpr TileShape kShortTile = {1, 1};
// Loads the fewest bytes for its arithmetic. Any larger, and the sums would not fit in registers.
constexpr TileShape kTallTile = {2, 2};

constexpr int MaxTileTokens(TileShape tile, Element weight) {
  return tile == kTallTile ? 128 : (weight == Element::kInt4 ? 32 : 64);
}

constexpr int kMaxGemmStages = 24;
constexpr int kStagedTokens = 64;  // That a warpgroup's epilogue transposes at once.

// Byte offsets in a stage, which starts with the weights' codes.
struct StageLayout {
  int weight_scales, token_scales, row_weights, tokens;
};

constexpr StageLayout LayOutStage(TileShape tile, Element weight) {
  const int per_token = MaxTileTokens(tile, weight) * static_cast<int>(sizeof(float));
  const int weight_scales = tile.panels() * PanelCodeBytes(weight);
  const int token_scales = weight_scales + tile.panels() * PanelScaleBytes(weight);
  // The swizzle is a function of the address, with a period of 1024.
  return {weight_scales, token_scales, token_scales + per_token,
          RoundUp(token_scales + 2 * per_token, 1024)};
}

struct MatrixIndex {
  int rows, first_row, first_share;  // A share is one tile's worth of a matrix's rows.
};

// Shared memory holds the stages, each warpgroup's staging area, and a MatrixIndex for each matrix.
struct Tiling {
  TileShape tile;
  int tokens;  // The most in a tile: 8, 16 or a multiple of 32.
  int blocks;
  int stages;
  int stage_bytes;
  int staging_bytes;
  int shared_bytes;
};

Tiling ChooseTiling(const Gemm& gemm, int multiprocessors);

// One for each type of weight, each compiled apart.
template <Element kWeight>
void LaunchGemm(const Gemm& gemm, const Tiling& tiling, cudaStream_t stream);

}  // namespace waybill::cuda
