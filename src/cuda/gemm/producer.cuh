// The warp that finds a block's tiles and loads their stages.
#pragma once

#include "cuda/gemm/problem.cuh"
#include "cuda/launch.cuh"

namespace waybill::cuda::gemm {

// Tiles that run at the same time cover this many shares of a matrix's rows, so that L2 serves both
// operands however large either is.
constexpr int kBandShares = 8;

// Run by one warp. Returns the number of shares in all.
__device__ inline int IndexMatrices(const Problem& p, MatrixIndex* index) {
  const RowGroups& groups = p.gemm.groups;
  const int matrices = p.gemm.weights.shape.count;
#pragma unroll 4  // So that the loads leave together: no weight can be fetched until they return.
  for (int m = Lane(); m < matrices; m += kWarp) index[m].rows = __ldcg(groups.counts + m);
  int2 total = {0, 0};
#pragma unroll 1
  for (int m = Lane(); m < RoundUp(matrices, kWarp); m += kWarp) {
    const int rows = m < matrices ? index[m].rows : 0;
    const int2 own = {groups.stride > 0 ? groups.stride : RoundUp(rows, kRowAlignment),
                      CeilDiv(rows, p.tiling.tokens)};
    int2 sum = own;
    for (int step = 1; step < kWarp; step *= 2) {
      const int2 below = {__shfl_up_sync(kAllLanes, sum.x, step),
                          __shfl_up_sync(kAllLanes, sum.y, step)};
      if (Lane() >= step) sum = {sum.x + below.x, sum.y + below.y};
    }
    if (m < matrices) index[m] = {rows, total.x + sum.x - own.x, total.y + sum.y - own.y};
    total.x += __shfl_sync(kAllLanes, sum.x, kWarp - 1);
    total.y += __shfl_sync(kAllLanes, sum.y, kWarp - 1);
  }
  __syncwarp();
  return total.y;
}

struct TileSource {
  Tile tile;
  const std::byte* block;  // That of the first slab.
  bool sole_reader;        // Of these weights.
};

template <class V>
__device__ TileSource FindTile(const Problem& p, const MatrixIndex* index, int number) {
  const int heights = p.panels / V::kPanels;
  const int matrices = p.gemm.weights.shape.count;
  const int any_share = number / heights;
  int m = 0;
  for (int step = 1 << (31 - __clz(matrices)); step > 0; step /= 2) {
    if (m + step < matrices && index[m + step].first_share <= any_share) m += step;
  }
  const MatrixIndex own = index[m];
  const int shares = CeilDiv(own.rows, p.tiling.tokens);
  const int band = (any_share - own.first_share) / kBandShares * kBandShares;
  const int band_shares = min(kBandShares, shares - band);
  const int in_band = number - (own.first_share + band) * heights;
  const int panel = in_band / band_shares * V::kPanels;
  // Shares are about equal, since even a narrow tile pays for all its weights.
  const int width = min(p.tiling.tokens, RoundUp(CeilDiv(own.rows, shares), 32));
  const int done = (band + in_band % band_shares) * width;
  const size_t block = Product((m * p.panels + panel) / kBlockPanels, p.slabs);
  return {{own.first_row + done, min(width, own.rows - done), panel},
          p.gemm.weights.data + block * BlockBytes(V::kWeight),
          shares == 1};
}

template <class V>
__device__ void FetchWeights(const Problem& p, const TileSource& source, int slab, int slot,
                             Control& control) {
  constexpr int kCodes = PanelCodeBytes(V::kWeight);
  constexpr int kScales = PanelScaleBytes(V::kWeight);
  const std::byte* block = source.block + Product(slab, BlockBytes(V::kWeight));
  std::byte* stage = StageAt(p, slot);
  auto* full = &control.full[slot];
  full->expect_transaction(V::kPanels * (kCodes + kScales));
  if constexpr (V::kPanels == kBlockPanels) {
    BulkCopy(stage, block, BlockBytes(V::kWeight), full, source.sole_reader);
  } else {
    const int panel = source.tile.first_panel % kBlockPanels;
    BulkCopy(stage, block + panel * kCodes, V::kPanels * kCodes, full, source.sole_reader);
    if constexpr (kScales > 0) {
      BulkCopy(stage + V::kWeightScales, block + kBlockPanels * kCodes + panel * kScales,
               V::kPanels * kScales, full, source.sole_reader);
    }
  }
}

// What the epilogue needs of each token comes with the last slab.
template <class V>
__device__ void FetchTokens(const Problem& p, const Tile& tile, int slab, int slot,
                            Control& control) {
  const RowBuffer& input = p.gemm.input;
  const int rows = RoundUp(tile.tokens, kRowAlignment);
  const int float_bytes = rows * static_cast<int>(sizeof(float));
  const size_t row = Product(slab * V::kTokenSlabs, input.capacity) + tile.first_row;
  const bool last = slab + 1 == p.slabs;
  const bool scaled = V::kScalesGroups || (V::kScalesRows && last);
  const bool weighted = last && p.gemm.output.row_weights != nullptr;
  std::byte* stage = StageAt(p, slot);
  auto* full = &control.full[slot];
  full->arrive_and_expect_tx(V::kTokenSlabs * rows * kSlabBytes +
                             (scaled + weighted) * float_bytes);
  for (int i = 0; i < V::kTokenSlabs; ++i) {
    BulkCopy(stage + V::kTokens + i * p.tiling.tokens * kSlabBytes,
             input.values + (row + i * input.capacity) * kSlabBytes, rows * kSlabBytes, full);
  }
  if (scaled) {
    BulkCopy(stage + V::kTokenScales, input.scales + (V::kScalesGroups ? row : tile.first_row),
             float_bytes, full);
  }
  if (weighted) {
    BulkCopy(stage + V::kRowWeights, p.gemm.output.row_weights + tile.first_row, float_bytes, full);
  }
}

template <class V>
__device__ void Produce(const Problem& p, Control& control) {
  if (p.gemm.needs == Needs::kRowsAndCounts) AwaitPrevious();
  if (p.gemm.needs == Needs::kNothing) cudaTriggerProgrammaticLaunchCompletion();
  auto* index = reinterpret_cast<MatrixIndex*>(StagingOf(p, V::kWarpgroups));
  const int tiles = IndexMatrices(p, index) * (p.panels / V::kPanels);
  if (!cute::elect_one_sync()) return;
  Ring ring = Ring::ForProducer();
  for (int number = blockIdx.x; number < tiles; number = NextTask(p.gemm.tickets, tiles)) {
    const TileSource source = FindTile<V>(p, index, number);
    // The first weights load while the previous kernel still runs. All else, the consumers' stores
    // included, comes after the wait for it.
    int ahead = 0;
    if (number == blockIdx.x && p.gemm.needs == Needs::kRows) {
#pragma unroll 1
      for (; ahead < min(p.slabs, p.tiling.stages); ++ahead) {
        FetchWeights<V>(p, source, ahead, ahead, control);
      }
      AwaitPrevious();
    }
#pragma unroll 1
    for (int slab = 0; slab < p.slabs; ++slab, ring = ring.Next(p.tiling.stages)) {
      control.empty[ring.slot].wait(ring.phase);
      if (slab == 0) control.tasks[ring.slot] = source.tile;
      if (slab >= ahead) FetchWeights<V>(p, source, slab, ring.slot, control);
      FetchTokens<V>(p, source.tile, slab, ring.slot, control);
    }
  }
  control.Close(ring);
  // The next kernel takes this one's end to mean that all before it have ended. One block's wait
  // shows that, and the others give their place to blocks that have work.
  if (blockIdx.x == 0) AwaitPrevious();
}

}  // namespace waybill::cuda::gemm
