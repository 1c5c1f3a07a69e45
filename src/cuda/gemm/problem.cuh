// What the GEMM's producer and consumers agree on.
#pragma once

#include <cutlass/fast_math.h>

#include "cuda/gemm/tiling.h"
#include "cuda/pipeline.cuh"

namespace waybill::cuda::gemm {

// The compile-time half of a GEMM.
template <Element kWeightType, Element kActivationType, Span kTokenSpan, TileKind kTileKind>
struct Variant {
  static constexpr Element kWeight = kWeightType;
  static constexpr Element kActivation = kActivationType;
  static constexpr TileKind kTile = kTileKind;
  static constexpr Scheme scheme() {
    return {.weight = kWeight, .activation = kActivation, .activation_span = kTokenSpan};
  }
  static constexpr bool kExists = HasTile(kTile, scheme());
  static constexpr bool kMayPair = MayPair(kTile, scheme());
  static constexpr bool kExpands = ExpandsWeights(scheme());
  static constexpr bool kScalesGroups = kActivation != Element::kBf16 && kTokenSpan == Span::kGroup;
  static constexpr bool kScalesRows = kActivation != Element::kBf16 && kTokenSpan == Span::kRow;
  static constexpr int kTokenSlabs = TokenSlabs(scheme());
  static constexpr int kSteps = 4 * kTokenSlabs;  // wgmmas in a stage.
  static constexpr int kWarpgroups = TileWarpgroups(kTile);
  static constexpr int kPanels = TilePanels(kTile);
  static constexpr int kPanelsEach = kPanels / kWarpgroups;
  static constexpr int kMaxTokens = MaxTileTokens(kTile, scheme());
  static constexpr int kWeightScales = LayOutStage(kTile, scheme()).weight_scales;
  static constexpr int kTokenScales = LayOutStage(kTile, scheme()).token_scales;
  static constexpr int kRowWeights = LayOutStage(kTile, scheme()).row_weights;
  static constexpr int kTokens = LayOutStage(kTile, scheme()).tokens;
  using Dot = std::conditional_t<kActivation == Element::kInt8, uint32_t, float>;
};

struct Problem {
  Gemm gemm;
  Tiling tiling;
  int panels;  // Of one matrix.
  int slabs;
  cutlass::FastDivmod heights;  // Clusters' tiles that one share of rows makes.
};

struct Tile {
  int first_row, tokens, first_panel;  // No tokens: no work is left.
};

using Control = RingControl<Tile, kMaxGemmStages>;

__device__ inline std::byte* StageAt(const Problem& p, int slot) {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory + slot * p.tiling.stage_bytes;
}

__device__ inline std::byte* StagingOf(const Problem& p, int warpgroup) {
  return StageAt(p, p.tiling.stages) + warpgroup * p.tiling.staging_bytes;
}

template <class V>
__device__ bool IsPaired(const Problem& p) {
  return V::kMayPair && p.tiling.cluster == 2;
}

__device__ inline int RankInPair() { return static_cast<int>(blockIdx.x % 2); }

// By every consumer. The other block of a pair hears from each warp.
template <class V>
__device__ void Release(const Problem& p, Control& control, int slot) {
  control.Release(slot);
  if (!IsPaired<V>(p)) return;
  __syncwarp();
  control.empty[slot].arrive(RankInPair() ^ 1, Lane() == 0);
}

// Likewise for a stage whose scales were read, unless `slot` is -1.
template <class V>
__device__ void ReleaseIfAny(const Problem& p, Control& control, int slot) {
  if (slot < 0) return;
  AwaitReads();
  Release<V>(p, control, slot);
}

__device__ inline void AwaitNextStage(const Problem& p, Control& control, Ring& ring) {
  ring = ring.Next(p.tiling.stages);
  control.full[ring.slot].wait(ring.phase);
}

// The first of this thread's two rows of a wgmma's 64. The other is 8 later.
__device__ inline int OwnRow() { return threadIdx.x % kWarpgroup / kWarp * 16 + Lane() / 4; }

}  // namespace waybill::cuda::gemm
