#include "cuda/gemm/tiling.h"

#include <algorithm>
#include <bit>

namespace waybill::cuda {
namespace {

constexpr int kKiB = 1024;
constexpr int kTallBlockBytes = 226 * kKiB;

int CountTiles(const Gemm& gemm, TileShape tile, int tokens) {
  const MatrixShape& shape = gemm.weights.shape;
  const int busy_matrices = std::min(shape.count, gemm.groups.most_total);
  const int shares = std::max(busy_matrices, CeilDiv(gemm.groups.most_total, tokens));
  return shares * (PackedRows(shape) / kPanelRows / tile.panels());
}

int TileTokens(const Gemm& gemm, TileShape tile) {
  const int needed = static_cast<int>(std::bit_ceil<unsigned>(gemm.groups.most_each));
  return std::clamp(needed, 8, MaxTileTokens(tile, gemm.weights.shape.scheme.weight));
}

Tiling Fill(const Gemm& gemm, TileShape tile, int tokens, int blocks, int budget) {
  const MatrixShape& shape = gemm.weights.shape;
  const int stage_bytes = LayOutStage(tile, shape.scheme.weight).tokens + tokens * kSlabBytes;
  const int staging_bytes = std::min(tokens, kStagedTokens) * kSlabBytes;
  const int fixed_bytes =
      tile.warpgroups * staging_bytes + shape.count * static_cast<int>(sizeof(MatrixIndex));
  const int stages = std::clamp((budget - fixed_bytes) / stage_bytes, 3, kMaxGemmStages);
  return {.tile = tile,
          .tokens = tokens,
          .blocks = blocks,
          .stages = stages,
          .stage_bytes = stage_bytes,
          .staging_bytes = staging_bytes,
          .shared_bytes = stages * stage_bytes + fixed_bytes};
}

}  // namespace

Tiling ChooseTiling(const Gemm& gemm, int multiprocessors) {
  const int tall_tokens = TileTokens(gemm, kTallTile);
  const int tall_tiles = CountTiles(gemm, kTallTile, tall_tokens);
  const bool grouped = gemm.weights.shape.count > 1;
  if (tall_tiles * 100 >= multiprocessors * (grouped ? 300 : 60)) {
    return Fill(gemm, kTallTile, tall_tokens, multiprocessors, kTallBlockBytes);
  }
  int tokens = TileTokens(gemm, kShortTile);
  while (!grouped && tokens > 16 && CountTiles(gemm, kShortTile, tokens / 2) <= multiprocessors) {
    tokens /= 2;
  }
  const int tiles = CountTiles(gemm, kShortTile, tokens);
  const int blocks_each = std::min(CeilDiv(tiles, multiprocessors), 3);
  const int budget = grouped ? 44 : (blocks_each == 1 ? 100 : (blocks_each == 2 ? 100 : 73));
  return Fill(gemm, kShortTile, tokens, std::min(tiles, blocks_each * multiprocessors),
              budget * kKiB);
}

void Multiply(const Gemm& gemm, int multiprocessors, cudaStream_t stream) {
  const Tiling tiling = ChooseTiling(gemm, multiprocessors);
  const Element weight = gemm.weights.shape.scheme.weight;
  if (weight == Element::kBf16) return LaunchGemm<Element::kBf16>(gemm, tiling, stream);
  if (weight == Element::kE4m3) return LaunchGemm<Element::kE4m3>(gemm, tiling, stream);
  LaunchGemm<Element::kInt4>(gemm, tiling, stream);
}

}  // namespace waybill::cuda
