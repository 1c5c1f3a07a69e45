// The consumer of TileKind::kTurned. A warpgroup takes 64 tokens and all four panels.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/problem.cuh"

namespace waybill::cuda::gemm {

constexpr int kPanelSums = kPanelRows / 2;  // That a thread holds, for its two tokens.

// Adds one group's product with panels 2 * half and the next.
template <class V>
__device__ void AddTurned(const std::byte* stage, int warpgroup, int half,
                          float (&sums)[2 * kPanelSums]) {
  using T = cute::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::_128, cute::_32>;
  using Mma = decltype(gmma::ss_op_selector<T, T, float, Shape>());
  const int first_token = warpgroup * kStagedTokens;
  const uint64_t tokens = Descriptor(stage + V::kTokens + first_token * kSlabBytes);
  const uint64_t weights = Descriptor(stage + 2 * half * PanelCodeBytes(V::kWeight));
  float dots[2 * kPanelSums];
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < V::kSteps; ++k) StartMma<Mma>(dots, k > 0, tokens + 2 * k, weights + 2 * k);
  cute::warpgroup_commit_batch();
  const auto* token_scales =
      reinterpret_cast<const float*>(stage + V::kTokenScales) + first_token + OwnRow();
  const auto* weight_scales =
      reinterpret_cast<const float*>(stage + V::kWeightScales) + 2 * half * kPanelRows;
  float scales[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    scales[i] = weight_scales[i / 2 * kGatedRows] * token_scales[i % 2 * 8];
  }
  cute::warpgroup_wait<0>();
  Pin(dots);
#pragma unroll
  for (int i = 0; i < 2 * kPanelSums; ++i) {
    sums[i] = fmaf(dots[i], scales[i / 16 * 2 + i / 2 % 2], sums[i]);
  }
}

__device__ inline void WriteTurned(const Problem& p, const PanelTarget& target, float2 weights,
                                   const float* sums) {
  const int token = threadIdx.x % kWarpgroup / kWarp * 16 + Lane() % 16;
  const uint32_t staging = cute::cast_smem_ptr_to_uint(StagingOf(p, target.warpgroup));
  SyncWarpgroup(target.warpgroup);
#pragma unroll
  for (int i = 0; i < kPanelSums / 8; ++i) {
    const auto finish = [&](int pair) {
      const float* two = sums + 8 * i + 2 * pair;
      const float weight = pair % 2 == 1 ? weights.y : weights.x;
      return PackBf16((two[0] + 0.0f) * weight, (two[1] + 0.0f) * weight);  // As a bias of 0 does.
    };
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     staging + Swizzled(token, i * 32 + Lane() / 16 * 16)),
                 "r"(finish(0)), "r"(finish(1)), "r"(finish(2)), "r"(finish(3))
                 : "memory");
  }
  SyncWarpgroup(target.warpgroup);
  WriteStaged(p, target, 0);
}

template <class V>
__device__ void MultiplyTurned(const Problem& p, int warpgroup, Control& control, Ring& ring,
                               const Tile& tile) {
  float sums[2][2 * kPanelSums] = {};
#pragma unroll 1
  for (int left = p.slabs;;) {
    AddTurned<V>(StageAt(p, ring.slot), warpgroup, 0, sums[0]);
    AddTurned<V>(StageAt(p, ring.slot), warpgroup, 1, sums[1]);
    if (--left == 0) break;
    control.Release(ring.slot);
    AwaitNextStage(p, control, ring);
  }
  const int first_token = warpgroup * kStagedTokens;
  const auto* row_weights = reinterpret_cast<const float*>(StageAt(p, ring.slot) + V::kRowWeights) +
                            first_token + OwnRow();
  const float2 weights =
      p.gemm.output.row_weights != nullptr ? float2{row_weights[0], row_weights[8]} : float2{1, 1};
#pragma unroll
  for (int i = 0; i < kBlockPanels; ++i) {
    const PanelTarget target = {warpgroup, tile.first_panel + i, tile.first_row + first_token,
                                tile.tokens - first_token};
    WriteTurned(p, target, weights, sums[i / 2] + i % 2 * kPanelSums);
  }
}

}  // namespace waybill::cuda::gemm
