// The warpgroups that multiply a block's tiles.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/problem.cuh"

namespace waybill::cuda::gemm {

constexpr int kSteps = 4;  // wgmmas in a slab. Each takes 32 bytes of every row.

// Starts one panel's product with one slab of tokens, both in shared memory.
template <class V, int kCount>
__device__ void StartFromShared(const std::byte* stage, int panel, float (&sums)[kCount],
                                bool accumulate) {
  constexpr bool kBf16 = V::kWeight == Element::kBf16;
  using T = std::conditional_t<kBf16, cute::bfloat16_t, cute::float_e4m3_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::Int<kBf16 ? 16 : 32>>;
  using Mma = decltype(gmma::ss_op_selector<T, T, float, Shape>());
  const uint64_t weights = Descriptor(stage + panel * PanelCodeBytes(V::kWeight));
  const uint64_t tokens = Descriptor(stage + V::kTokens);
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    StartMma<Mma>(sums, accumulate || k > 0, weights + 2 * k, tokens + 2 * k);
  }
}

struct Nibbles {
  uint4 halves[2];
};

__device__ inline Nibbles LoadNibbles(const std::byte* stage, int panel) {
  const auto* own = reinterpret_cast<const uint4*>(stage + panel * PanelCodeBytes(Element::kInt4)) +
                    threadIdx.x % kWarpgroup;
  return {own[0], own[kWarpgroup]};
}

// Expands a panel's nibbles as ToNibble() describes, and starts their product with the tokens.
template <class V, int kCount>
__device__ void StartFromNibbles(const std::byte* stage, const Nibbles& nibbles,
                                 uint32_t (&codes)[4 * kSteps], float (&dots)[kCount]) {
  using E4m3 = cute::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::_32>;
  using Mma = decltype(gmma::rs_op_selector<E4m3, E4m3, float, Shape>());
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const uint32_t x = reinterpret_cast<const uint32_t*>(&nibbles)[i / 2] >> i % 2 * 4;
    codes[i] = (x & 0x0f0f0f0f) + (x & 0x01010101) * 129;
  }
  Pin(codes);
  const uint64_t tokens = Descriptor(stage + V::kTokens);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    const uint32_t* a = codes + 4 * k;
    StartMma<Mma>(dots, k > 0, a[0], a[1], a[2], a[3], tokens + 2 * k);
  }
}

// Waits for one group's dots and adds them, scaled, to the sums.
template <class V, int kCount>
__device__ void Promote(const std::byte* stage, int panel, float (&dots)[kCount],
                        float (&sums)[kCount]) {
  const float2 weight_scales = reinterpret_cast<const float2*>(
      stage + V::kWeightScales)[panel * kPanelRows / 2 + threadIdx.x % kWarpgroup / 4];
  const auto* token_scales = reinterpret_cast<const float2*>(stage + V::kTokenScales) + Lane() % 4;
  cute::warpgroup_wait<0>();
  Pin(dots);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float scale = i / 2 % 2 == 1 ? weight_scales.y : weight_scales.x;
    if constexpr (V::kScalesGroups) {
      const float2 both = token_scales[i / 4 * 4];
      scale *= i % 2 == 1 ? both.y : both.x;
    }
    sums[i] = fmaf(dots[i], scale, sums[i]);
  }
}

// Both require that the stage at `ring` is full. They leave `ring` at the tile's last stage, which
// they do not release.
template <class V, int kCount>
__device__ void SumUnscaled(const Problem& p, int first_panel, Control& control, Ring& ring,
                            float (&sums)[V::kPanelsEach][kCount]) {
  const auto start = [&](bool accumulate) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < V::kPanelsEach; ++i) {
      StartFromShared<V>(StageAt(p, ring.slot), first_panel + i, sums[i], accumulate);
    }
    cute::warpgroup_commit_batch();
  };
#pragma unroll
  for (auto& panel : sums) Pin(panel);
  start(false);
#pragma unroll 1
  for (int slab = 1; slab < p.slabs; ++slab) {
    const int previous = ring.slot;
    ring = ring.Next(p.tiling.stages);
    control.full[ring.slot].wait(ring.phase);
    start(true);
    cute::warpgroup_wait<1>();
    control.Release(previous);
  }
  cute::warpgroup_wait<0>();
#pragma unroll
  for (auto& panel : sums) Pin(panel);
}

template <class V, int kCount>
__device__ void SumScaled(const Problem& p, int first_panel, Control& control, Ring& ring,
                          float (&sums)[V::kPanelsEach][kCount]) {
  constexpr bool kInt4 = V::kWeight == Element::kInt4;
  float dots[kCount];
  uint32_t codes[4 * kSteps];
  Nibbles nibbles;
  if constexpr (kInt4) nibbles = LoadNibbles(StageAt(p, ring.slot), first_panel);
#pragma unroll 1
  for (int left = p.slabs; left > 0; --left) {
    const int slot = ring.slot;
    const std::byte* stage = StageAt(p, slot);
#pragma unroll
    for (int i = 0; i < V::kPanelsEach; ++i) {
      if constexpr (kInt4) {
        StartFromNibbles<V>(stage, nibbles, codes, dots);
      } else {
        cute::warpgroup_arrive();
        StartFromShared<V>(stage, first_panel + i, dots, false);
      }
      cute::warpgroup_commit_batch();
      // The next operands are fetched while the tensor cores work.
      if (i + 1 == V::kPanelsEach && left > 1) {
        ring = ring.Next(p.tiling.stages);
        control.full[ring.slot].wait(ring.phase);
      }
      if constexpr (kInt4) {
        nibbles = LoadNibbles(StageAt(p, ring.slot), first_panel + (i + 1) % V::kPanelsEach);
      }
      Promote<V>(stage, first_panel + i, dots, sums[i]);
    }
    if (left > 1) control.Release(slot);
  }
}

template <class V, int kWidth>
__device__ void MultiplyTile(const Problem& p, int warpgroup, Control& control, Ring& ring,
                             const Tile& tile) {
  const int first_panel = warpgroup * V::kPanelsEach;
  float sums[V::kPanelsEach][kWidth / 2] = {};
  if constexpr (V::kWeight == Element::kBf16) {
    SumUnscaled<V>(p, first_panel, control, ring, sums);
  } else {
    SumScaled<V>(p, first_panel, control, ring, sums);
  }
#pragma unroll
  for (int i = 0; i < V::kPanelsEach; ++i) {
    const PanelTarget target = {warpgroup, tile.first_panel + first_panel + i, tile.first_row,
                                tile.tokens};
    if (V::kWeight == Element::kBf16 && p.gemm.output.logits != nullptr) {
      WriteLogits(p, target, sums[i]);
    } else {
      WriteRows<V>(p, target, StageAt(p, ring.slot), sums[i]);
    }
  }
}

// Every tile takes the narrowest instruction that holds it, so hot and cold experts share a launch.
template <class V, int kWidth, int... kWider>
__device__ void MultiplyNarrowest(const Problem& p, int warpgroup, Control& control, Ring& ring,
                                  const Tile& tile) {
  if constexpr (kWidth < V::kMaxTokens) {
    if (tile.tokens > kWidth)
      return MultiplyNarrowest<V, kWider...>(p, warpgroup, control, ring, tile);
  }
  MultiplyTile<V, kWidth>(p, warpgroup, control, ring, tile);
}

template <class V>
__device__ void Consume(const Problem& p, int warpgroup, Control& control) {
  for (Ring ring;; ring = ring.Next(p.tiling.stages)) {
    control.full[ring.slot].wait(ring.phase);
    const Tile tile = control.tasks[ring.slot];
    if (tile.tokens == 0) return;
    MultiplyNarrowest<V, 8, 16, 32, 64, 96, 128>(p, warpgroup, control, ring, tile);
    control.Release(ring.slot);
  }
}

}  // namespace waybill::cuda::gemm
