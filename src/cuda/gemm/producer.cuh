// The warp that finds a block's tiles and loads their stages.
#pragma once

#include "cuda/gemm/pair.cuh"
#include "cuda/gemm/problem.cuh"
#include "cuda/launch.cuh"

namespace waybill::cuda::gemm {

// Tiles that run at the same time cover this many shares of a matrix's rows, so that L2 serves both
// operands however large either is.
constexpr int kBandShares = 8;

// Without a division: all that runs before a tile's first load is latency.
__device__ inline int SharesOf(const Problem& p, int rows) {
  return (rows + p.tiling.tokens - 1) >> (__ffs(p.tiling.tokens) - 1);
}

// Run by one warp. Returns the number of shares in all.
__device__ inline int IndexMatrices(const Problem& p, MatrixIndex* index) {
  const RowGroups& groups = p.gemm.groups;
  const int matrices = p.gemm.weights.shape.count;
  if (matrices == 1 && groups.first_row == nullptr) {
    const int rows = __ldcg(groups.counts);
    if (Lane() == 0) index[0] = {rows};
    __syncwarp();
    return SharesOf(p, rows);
  }
#pragma unroll 4  // So that the loads leave together: no weight can be fetched until they return.
  for (int m = Lane(); m < matrices; m += kWarp) index[m].rows = __ldcg(groups.counts + m);
  int2 total = {groups.first_row != nullptr ? __ldcg(groups.first_row) : 0, 0};
#pragma unroll 1
  for (int m = Lane(); m < RoundUp(matrices, kWarp); m += kWarp) {
    const int rows = m < matrices ? index[m].rows : 0;
    const int2 own = {groups.stride > 0 ? groups.stride : RoundUp(rows, kRowAlignment),
                      SharesOf(p, rows)};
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
  const int heights = p.heights.divisor;
  const int matrices = p.gemm.weights.shape.count;
  const int any_share = p.heights.div(number);
  int m = 0;
#pragma unroll 1
  for (int step = 1 << (31 - __clz(matrices)); step > 0 && matrices > 1; step /= 2) {
    if (m + step < matrices && index[m + step].first_share <= any_share) m += step;
  }
  const MatrixIndex own = index[m];
  const int shares = SharesOf(p, own.rows);
  constexpr int kStep = V::kTile == TileKind::kMedium ? 64 : 32;  // Between wide products.
  Tile tile = {own.first_row, own.rows, number - own.first_share * heights};
  if (shares > 1) {
    const unsigned band = (any_share - own.first_share) / kBandShares * kBandShares;
    const unsigned band_shares = min(kBandShares, shares - band);
    const unsigned in_band = tile.first_panel - band * heights;
    // Shares are about equal, since even a narrow tile pays for all its weights.
    const int width = min(p.tiling.tokens, RoundUp(CeilDiv<unsigned>(own.rows, shares), kStep));
    const int done = (band + in_band % band_shares) * width;
    tile = {own.first_row + done, min(width, own.rows - done),
            static_cast<int>(in_band / band_shares)};
  }
  tile.first_panel *= p.tiling.cluster_panels();
  if (IsPaired<V>(p)) tile.first_panel += RankInPair() * V::kPanels;
  const size_t block = Product((m * p.panels + tile.first_panel) / kBlockPanels, p.slabs);
  return {tile, p.gemm.weights.data + block * BlockBytes(V::kWeight), shares == 1};
}

// Loads one tile's slabs in order. A narrow tile runs as fast as one thread can issue its copies,
// so all that can be is worked out beforehand.
template <class V>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& p, const TileSource& source, Control& control)
      : p_(p),
        control_(control),
        stages_(cute::cast_smem_ptr_to_uint(StageAt(p, 0))),
        barriers_(cute::cast_smem_ptr_to_uint(control.full)),
        sole_reader_(source.sole_reader),
        first_row_(source.tile.first_row),
        float_bytes_(RoundUp<unsigned>(source.tile.tokens, kRowAlignment) * sizeof(float)),
        token_bytes_(float_bytes_ * (kSlabBytes / sizeof(float))),
        codes_(source.block + source.tile.first_panel % kBlockPanels * kCodes),
        scales_(source.block + kBlockPanels * kCodes +
                source.tile.first_panel % kBlockPanels * kScales),
        tokens_(p.gemm.input.values + Product(first_row_, kSlabBytes)),
        token_scales_(p.gemm.input.scales + first_row_) {}

  // Also tells the stage's barrier of all that will come.
  __device__ void FetchWeights(int slot) {
    control_.full[slot].arrive_and_expect_tx(V::kPanels * (kCodes + kScales) +
                                             V::kTokenSlabs * token_bytes_ +
                                             (V::kScalesGroups ? float_bytes_ : 0));
    if constexpr (V::kPanels == kBlockPanels) {
      Copy(slot, 0, codes_, BlockBytes(V::kWeight), sole_reader_);
    } else {
      Copy(slot, 0, codes_, V::kPanels * kCodes, sole_reader_);
      if constexpr (kScales > 0) {
        Copy(slot, V::kWeightScales, scales_, V::kPanels * kScales, sole_reader_);
      }
    }
    codes_ += BlockBytes(V::kWeight);
    scales_ += BlockBytes(V::kWeight);
  }

  // What the epilogue needs of each token comes with the last slab, before the stage can be whole.
  __device__ void FetchTokens(int slot, bool last) {
    if (last) FetchForEpilogue(slot);
    for (int i = 0; i < V::kTokenSlabs; ++i) {
      CopyTokens(slot, V::kTokens + i * p_.tiling.tokens * kSlabBytes);
      tokens_ += Product(p_.gemm.input.capacity, kSlabBytes);
    }
    if constexpr (V::kScalesGroups) {
      Copy(slot, V::kTokenScales, token_scales_, float_bytes_);
      token_scales_ += p_.gemm.input.capacity;
    }
  }

 private:
  static constexpr int kCodes = PanelCodeBytes(V::kWeight);
  static constexpr int kScales = PanelScaleBytes(V::kWeight);

  __device__ void Copy(int slot, int offset, const void* from, int bytes, bool once = false) const {
    BulkCopy(stages_ + slot * p_.tiling.stage_bytes + offset, from, bytes,
             barriers_ + slot * sizeof(control_.full[0]), once);
  }

  __device__ void CopyTokens(int slot, int offset) const {
    if (!IsPaired<V>(p_)) return Copy(slot, offset, tokens_, token_bytes_);
    const uint32_t own = RankInPair() * (token_bytes_ / 2);
    BulkCopyToPair(stages_ + slot * p_.tiling.stage_bytes + offset + own, tokens_ + own,
                   token_bytes_ / 2, barriers_ + slot * sizeof(control_.full[0]));
  }

  __device__ void FetchForEpilogue(int slot) const {
    const float* row_weights = p_.gemm.output.row_weights;
    const int copies = (V::kScalesRows ? 1 : 0) + (row_weights != nullptr ? 1 : 0);
    if (copies == 0) return;
    control_.full[slot].expect_transaction(copies * float_bytes_);
    if (V::kScalesRows) Copy(slot, V::kTokenScales, token_scales_, float_bytes_);
    if (row_weights != nullptr) Copy(slot, V::kRowWeights, row_weights + first_row_, float_bytes_);
  }

  const Problem& p_;
  Control& control_;
  uint32_t stages_, barriers_;
  bool sole_reader_;
  int first_row_;
  uint32_t float_bytes_, token_bytes_;
  const std::byte *codes_, *scales_, *tokens_;
  const float* token_scales_;
};

template <class V>
__device__ void Produce(const Problem& p, Control& control) {
  if (p.gemm.needs == Needs::kRowsAndCounts) AwaitPrevious();
  auto* index = reinterpret_cast<MatrixIndex*>(StagingOf(p, V::kWarpgroups));
  const int tiles = IndexMatrices(p, index) * p.heights.divisor;
  if (!cute::elect_one_sync()) return;
  Pair pair;
  const auto next_tile = [&] {
    return IsPaired<V>(p) ? pair.NextTile(p.gemm.tickets, tiles)
                          : NextTask(p.gemm.tickets, tiles, gridDim.x);
  };
  Ring ring = Ring::ForProducer();
  const int first = IsPaired<V>(p) ? blockIdx.x / 2 : blockIdx.x;
  for (int number = first; number < tiles; number = next_tile()) {
    const TileSource source = FindTile<V>(p, index, number);
    TileLoader<V> loader(p, source, control);
    control.empty[ring.slot].wait(ring.phase);
    control.tasks[ring.slot] = source.tile;
    int left = p.slabs;
    // The first weights load while the previous kernel still runs. All else, the consumers' stores
    // included, comes after the wait for it.
    if (number == first && p.gemm.needs == Needs::kRows) {
      const int ahead = min(p.slabs, p.tiling.stages);
#pragma unroll 1
      for (int slot = 0; slot < ahead; ++slot) loader.FetchWeights(slot);
      AwaitPrevious();
#pragma unroll 1
      for (int slot = 0; slot < ahead; ++slot) loader.FetchTokens(slot, --left == 0);
      ring = Ring{ahead - 1, ring.phase}.Next(p.tiling.stages);
    }
#pragma unroll 1
    for (; left > 0; ring = ring.Next(p.tiling.stages)) {
      control.empty[ring.slot].wait(ring.phase);
      loader.FetchWeights(ring.slot);
      loader.FetchTokens(ring.slot, --left == 0);
    }
  }
  control.Close(ring);
  if (IsPaired<V>(p)) Pair::Part(p, control, ring);
  Leave();
}

}  // namespace waybill::cuda::gemm
