// The consumer of TileKind::kTurned. A warpgroup takes 64 tokens and all four panels.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/product.cuh"
#include "cuda/rows/fragment.cuh"

namespace waybill::cuda::gemm {

constexpr int kPanelSums = kPanelRows / 2;  // That a thread holds, for its two tokens.

// For each half of each panel, and each of a thread's two tokens.
struct TurnedScales {
  float values[2][8];

  template <class V>
  __device__ void Load(const std::byte* stage, int warpgroup) {
    const auto* of_tokens = reinterpret_cast<const float*>(stage + V::kTokenScales) +
                            warpgroup * kStagedTokens + OwnRow();
    const auto* of_weights = reinterpret_cast<const float*>(stage + V::kWeightScales);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      values[i / 8][i % 8] = of_weights[i / 2 * kGatedRows] * of_tokens[i % 2 * 8];
    }
  }
};

// Adds one group's product with panels 2 * half and the next. `meanwhile` runs while the tensor
// cores work.
template <class V, class Meanwhile>
__device__ void AddTurned(uint32_t stage, int warpgroup, int half, const float (&scales)[8],
                          float (&sums)[2 * kPanelSums], Meanwhile meanwhile) {
  using T = cute::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::_128, cute::_32>;
  using Mma = decltype(gmma::ss_op_selector<T, T, float, Shape>());
  const uint32_t tokens = stage + V::kTokens / 16 + warpgroup * (kStagedTokens * kSlabBytes / 16);
  const uint32_t weights = stage + 2 * half * PanelCodeBytes(V::kWeight) / 16;
  float dots[2 * kPanelSums];
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < V::kSteps; ++k) {
    StartMma<Mma>(dots, k > 0, Descriptor(tokens + 2 * k), Descriptor(weights + 2 * k));
  }
  cute::warpgroup_commit_batch();
  meanwhile();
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
  WriteStaged<kStagedTokens>(p, target, 0);
}

// A gated tile is one group of SwiGLU's output, and a lane holds the gate and the up of its values.
__device__ inline void WriteNext(const Problem& p, const Tile& tile, int token,
                                 const float (&sums)[2][2 * kPanelSums]) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    uint32_t pairs[kFragmentPairs];
#pragma unroll
    for (int i = 0; i < kFragmentPairs; ++i) {
      const auto round = [&](int first) {
        const float* two = sums[i / 8] + i / 4 % 2 * kPanelSums + first + i % 4 * 4 + 2 * h;
        return PackBf16(two[0] + 0.0f, two[1] + 0.0f);
      };
      pairs[i] = SwiGlu(round(0), round(kPanelSums / 2));
    }
    StoreFragment(pairs, p.gemm.output.next, tile.first_row + token + 8 * h,
                  tile.first_panel / kBlockPanels, token + 8 * h < tile.tokens);
  }
}

template <class V>
__device__ void MultiplyTurned(const Problem& p, int warpgroup, Control& control, Cursor& cursor,
                               const Tile& tile) {
  Ring& ring = cursor.ring;
  float sums[2][2 * kPanelSums] = {};
  TurnedScales next;
  next.Load<V>(StageAt(p, ring.slot), warpgroup);
  int previous = -1;
#pragma unroll 1
  for (int left = p.slabs; left > 0; --left) {
    const TurnedScales scales = next;
    const uint32_t stage = cursor.At(p, ring.slot, 0).mma_stage;
    AddTurned<V>(stage, warpgroup, 0, scales.values[0], sums[0],
                 [&] { ReleaseIfAny<V>(p, control, previous); });
    previous = ring.slot;
    AddTurned<V>(stage, warpgroup, 1, scales.values[1], sums[1], [&] {
      if (left == 1) return;
      AwaitNextStage(p, control, ring);
      next.Load<V>(StageAt(p, ring.slot), warpgroup);
    });
  }
  const int first_token = warpgroup * kStagedTokens;
  if (p.tiling.writes_next) return WriteNext(p, tile, first_token + OwnRow(), sums);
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
