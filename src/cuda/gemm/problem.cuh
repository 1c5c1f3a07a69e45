// What the GEMM's producer and consumers agree on.
#pragma once

#include "cuda/gemm/tiling.h"
#include "cuda/pipeline.cuh"

namespace waybill::cuda::gemm {

// The compile-time half of a GEMM.
template <Element kWeightType, Span kTokenSpan, int kWarpgroupCount, int kPanelCount>
struct Variant {
  static constexpr Element kWeight = kWeightType;
  static constexpr bool kScalesGroups = kWeight != Element::kBf16 && kTokenSpan == Span::kGroup;
  static constexpr bool kScalesRows = kWeight != Element::kBf16 && kTokenSpan == Span::kRow;
  static constexpr int kWarpgroups = kWarpgroupCount;
  static constexpr int kPanelsEach = kPanelCount;
  static constexpr int kPanels = kWarpgroups * kPanelsEach;
  static constexpr int kMaxTokens = MaxTileTokens({kWarpgroups, kPanelsEach}, kWeight);
  static constexpr int kWeightScales =
      LayOutStage({kWarpgroups, kPanelsEach}, kWeight).weight_scales;
  static constexpr int kTokenScales = LayOutStage({kWarpgroups, kPanelsEach}, kWeight).token_scales;
  static constexpr int kRowWeights = LayOutStage({kWarpgroups, kPanelsEach}, kWeight).row_weights;
  static constexpr int kTokens = LayOutStage({kWarpgroups, kPanelsEach}, kWeight).tokens;
};

struct Problem {
  Gemm gemm;
  Tiling tiling;
  int panels;  // Of one matrix.
  int slabs;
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

}  // namespace waybill::cuda::gemm
