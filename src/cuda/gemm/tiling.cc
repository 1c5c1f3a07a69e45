#include "cuda/gemm/tiling.h"

#include <algorithm>
#include <bit>

namespace waybill::cuda {
namespace {

constexpr int kKiB = 1024;
constexpr int kWholeMultiprocessor = 226 * kKiB;

int BusyMatrices(const Gemm& gemm) {
  return std::min(gemm.weights.shape.count, gemm.groups.expected_total);
}

int MeanRows(const Gemm& gemm) { return CeilDiv(gemm.groups.expected_total, BusyMatrices(gemm)); }

int CountTiles(const Gemm& gemm, TileKind tile, int tokens) {
  const int shares = std::max(BusyMatrices(gemm), CeilDiv(gemm.groups.expected_total, tokens));
  return shares * (PackedRows(gemm.weights.shape) / kPanelRows / TilePanels(tile));
}

// Room for more tokens than most experts get would cost stages.
int TileTokens(const Gemm& gemm, TileKind tile) {
  const int likely = std::min(gemm.groups.most_each, 2 * MeanRows(gemm));
  return std::clamp(static_cast<int>(std::bit_ceil<unsigned>(likely)), MinTileTokens(tile),
                    MaxTileTokens(tile, gemm.weights.shape.scheme));
}

Tiling Fill(const Gemm& gemm, TileKind tile, int tokens, int blocks, int budget) {
  const MatrixShape& shape = gemm.weights.shape;
  const int stage_bytes =
      LayOutStage(tile, shape.scheme).tokens + TokenSlabs(shape.scheme) * tokens * kSlabBytes;
  const int staging_bytes = std::min(tokens, kStagedTokens) * kSlabBytes;
  const int fixed_bytes =
      TileWarpgroups(tile) * staging_bytes + shape.count * static_cast<int>(sizeof(MatrixIndex));
  const int stages = std::clamp((budget - fixed_bytes) / stage_bytes, 3, kMaxGemmStages);
  return {.tile = tile,
          .tokens = tokens,
          .blocks = blocks,
          .stages = stages,
          .stage_bytes = stage_bytes,
          .staging_bytes = staging_bytes,
          .shared_bytes = stages * stage_bytes + fixed_bytes};
}

// Each half of every panel must have one scale.
bool CanTurn(const Gemm& gemm) {
  const MatrixShape& shape = gemm.weights.shape;
  return HasTile(TileKind::kTurned, shape.scheme) && shape.scheme.weight_span == Span::kBlock &&
         PackedRow(shape, 1, 0) % kGatedRows == 0 && PackedRow(shape, 2, 0) % kGatedRows == 0 &&
         gemm.output.bias == nullptr && gemm.output.logits == nullptr;
}

TileKind KindForManyTiles(const Gemm& gemm) {
  const Scheme& scheme = gemm.weights.shape.scheme;
  if (MeanRows(gemm) >= 128 && CanTurn(gemm)) return TileKind::kTurned;
  const bool expands = ExpandsWeights(scheme) && HasTile(TileKind::kMedium, scheme);
  return expands && MeanRows(gemm) > 128 ? TileKind::kMedium : TileKind::kTall;
}

Tiling ShortTiling(const Gemm& gemm, int multiprocessors) {
  constexpr TileKind kShort = TileKind::kShort;
  const bool grouped = gemm.weights.shape.count > 1;
  int tokens = TileTokens(gemm, kShort);
  while (!grouped && tokens > 16 && CountTiles(gemm, kShort, tokens / 2) <= multiprocessors) {
    tokens /= 2;
  }
  const int tiles = CountTiles(gemm, kShort, tokens);
  const int blocks_each = std::min(CeilDiv(tiles, multiprocessors), 3);
  // Shared and routed experts must fit side by side.
  const int budget = grouped ? 56 : (blocks_each < 3 ? 112 : 73);
  return Fill(gemm, kShort, tokens, std::min(tiles, blocks_each * multiprocessors),
              (gemm.yields ? 42 : budget) * kKiB);
}

Tiling ChooseTiles(const Gemm& gemm, int multiprocessors) {
  const MatrixShape& shape = gemm.weights.shape;
  const int tall_tiles = CountTiles(gemm, TileKind::kTall, TileTokens(gemm, TileKind::kTall));
  if (shape.count > 1 ? MeanRows(gemm) > 6 : tall_tiles * 100 >= multiprocessors * 60) {
    const TileKind tile = KindForManyTiles(gemm);
    return Fill(gemm, tile, TileTokens(gemm, tile), multiprocessors, kWholeMultiprocessor);
  }
  const Tiling short_tiling = ShortTiling(gemm, multiprocessors);
  // With more than a block to an SM, short tiles wait on L2.
  if (shape.count == 1 && MeanRows(gemm) >= 128 && short_tiling.blocks > multiprocessors &&
      HasTile(TileKind::kMedium, shape.scheme)) {
    const bool narrow = CountTiles(gemm, TileKind::kMedium, 64) <= multiprocessors;
    const int tokens = narrow ? 64 : 128;
    const int blocks = std::min(CountTiles(gemm, TileKind::kMedium, tokens), multiprocessors);
    return Fill(gemm, TileKind::kMedium, tokens, blocks, kWholeMultiprocessor);
  }
  return short_tiling;
}

}  // namespace

Tiling ChooseTiling(const Gemm& gemm, int multiprocessors) {
  Tiling tiling = ChooseTiles(gemm, multiprocessors);
  const MatrixShape& shape = gemm.weights.shape;
  // See Pair for why a tile must be longer than the ring.
  if (MayPair(tiling.tile, shape.scheme) && tiling.blocks % 2 == 0 &&
      PackedSlabs(shape) > tiling.stages) {
    tiling.cluster = 2;
  }
  const RowBuffer& next = gemm.output.next;
  tiling.writes_next = tiling.tile == TileKind::kTurned && next.values != nullptr &&
                       next.takes_lone_groups() && next.scheme.activation == Element::kE4m3;
  return tiling;
}

bool Multiply(const Gemm& gemm, int multiprocessors, cudaStream_t stream) {
  using enum Element;
  const Scheme& scheme = gemm.weights.shape.scheme;
  const bool int4 = scheme.weight == kInt4;
  auto* launch = LaunchGemm<kBf16, kBf16>;
  if (scheme.activation == kE4m3) {
    launch = int4 ? LaunchGemm<kInt4, kE4m3> : LaunchGemm<kE4m3, kE4m3>;
  } else if (scheme.activation == kInt8) {
    launch = int4 ? LaunchGemm<kInt4, kInt8> : LaunchGemm<kInt8, kInt8>;
  } else if (scheme.weight != kBf16) {
    launch = int4 ? LaunchGemm<kInt4, kBf16> : LaunchGemm<kInt8, kBf16>;
  }
  const Tiling tiling = ChooseTiling(gemm, multiprocessors);
  launch(gemm, tiling, stream);
  return tiling.writes_next;
}

}  // namespace waybill::cuda
