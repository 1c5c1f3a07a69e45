// The warpgroups that multiply a block's tiles. Every Sum function requires that the stage at
// the cursor is full, and leaves the cursor at the tile's last stage, which it does not release.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/product.cuh"
#include "cuda/gemm/turned.cuh"

namespace waybill::cuda::gemm {

constexpr int kWidestProduct = 128;

template <class V, int kCount>
__device__ void SumUnscaled(const Problem& p, int first_panel, Control& control, Cursor& cursor,
                            float (&sums)[V::kPanelsEach][kCount]) {
  const auto start = [&](bool accumulate) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < V::kPanelsEach; ++i) {
#pragma unroll
      for (int k = 0; k < V::kSteps; ++k) {
        StartStep<V>(p, cursor.At(p, cursor.ring.slot, first_panel + i), {}, k, sums[i],
                     accumulate || k > 0);
      }
    }
    cute::warpgroup_commit_batch();
  };
#pragma unroll
  for (auto& panel : sums) Pin(panel);
  start(false);
#pragma unroll 1
  for (int slab = 1; slab < p.slabs; ++slab) {
    const int previous = cursor.ring.slot;
    AwaitNextStage(p, control, cursor.ring);
    start(true);
    cute::warpgroup_wait<1>();
    Release<V>(p, control, previous);
  }
  cute::warpgroup_wait<0>();
#pragma unroll
  for (auto& panel : sums) Pin(panel);
}

// A narrow product is all latency. Groups start from zero, so several can run at once.
template <class V, int kGroups, int kCount>
__device__ void AddGroups(const Problem& p, int panel, Control& control, Cursor& cursor, int& left,
                          float (&sums)[kCount]) {
  int slots[kGroups] = {};
  Fragments<V> fragments[kGroups];
  typename V::Dot dots[kGroups][kCount];
  float2 weight_scales[kGroups];
  const auto operands = [&](int i) { return cursor.At(p, slots[i], panel); };
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    if (i > 0) AwaitNextStage(p, control, cursor.ring);
    slots[i] = cursor.ring.slot;
    Expand<V>(LoadStored<V>(StageAt(p, cursor.ring.slot), panel), fragments[i]);
  }
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < V::kSteps; ++k) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) StartStep<V>(p, operands(i), fragments[i], k, dots[i], k > 0);
  }
  cute::warpgroup_commit_batch();
#pragma unroll
  for (int i = 0; i < kGroups; ++i) weight_scales[i] = LoadWeightScales<V>(operands(i));
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int i = 0; i < kGroups; ++i) Promote<V>(operands(i), weight_scales[i], dots[i], sums);
  left -= kGroups;
  AwaitReads();
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    if (i + 1 < kGroups || left > 0) Release<V>(p, control, slots[i]);
  }
  if (left > 0) AwaitNextStage(p, control, cursor.ring);
}

template <class V, int kCount>
__device__ void SumNarrow(const Problem& p, int panel, Control& control, Cursor& cursor,
                          float (&sums)[kCount]) {
  // As many as the registers hold. A larger tile's ring is too short for more than two.
  constexpr int kMost = V::kTile == TileKind::kShort ? std::min(4, 32 / kCount) : 2;
  constexpr int kGroups = kMost / (V::kExpands ? V::kSteps / 2 : 1);
#pragma unroll 1
  for (int left = p.slabs; left > 0;) {
    if constexpr (kGroups > 1) {
      if (left >= kGroups && p.tiling.stages >= 2 * kGroups) {
        AddGroups<V, kGroups>(p, panel, control, cursor, left, sums);
        continue;
      }
    }
    AddGroups<V, 1>(p, panel, control, cursor, left, sums);
  }
}

// `beyond` is the sums of the tokens after the widest product's, if there are any.
template <class V, int kCount, class... Beyond>
__device__ void SumScaled(const Problem& p, int first_panel, Control& control, Cursor& cursor,
                          float (&sums)[V::kPanelsEach][kCount], Beyond&... beyond) {
  Fragments<V> fragments;
  Stored<V> stored = LoadStored<V>(StageAt(p, cursor.ring.slot), first_panel);
  int previous = -1;
#pragma unroll 1
  for (int left = p.slabs; left > 0; --left) {
    const int slot = cursor.ring.slot;
    // All that can wait is done while the tensor cores work.
    const auto release = [&] { ReleaseIfAny<V>(p, control, previous); };
#pragma unroll
    for (int i = 0; i < V::kPanelsEach; ++i) {
      const auto fetch_next = [&] {
        if (i == 0 && sizeof...(beyond) == 0) release();
        if (i + 1 == V::kPanelsEach && left > 1) AwaitNextStage(p, control, cursor.ring);
        stored =
            LoadStored<V>(StageAt(p, cursor.ring.slot), first_panel + (i + 1) % V::kPanelsEach);
      };
      const Operands at = cursor.At(p, slot, first_panel + i);
      Expand<V>(stored, fragments);
      if constexpr (sizeof...(beyond) == 0) {
        AddProduct<V>(p, at, fragments, sums[i], fetch_next);
      } else {
        AddProduct<V>(p, at, fragments, sums[i], release);
        Pin(sums[i]);  // Or both products' dots would be held at once.
        AddProduct<V>(p, {at.stage, at.mma_stage, at.panel, kWidestProduct}, fragments, beyond...,
                      fetch_next);
      }
    }
    previous = slot;
  }
}

template <class V, int kWidth>
__device__ void MultiplyTile(const Problem& p, int warpgroup, Control& control, Cursor& cursor,
                             const Tile& tile) {
  const int first_panel = warpgroup * V::kPanelsEach;
  const auto write = [&](int panel, int first_token, const auto& sums) {
    WritePanel<V>(p,
                  {warpgroup, tile.first_panel + first_panel + panel, tile.first_row + first_token,
                   tile.tokens - first_token},
                  StageAt(p, cursor.ring.slot) + first_token * sizeof(float), sums);
  };
  float sums[V::kPanelsEach][std::min(kWidth, +kWidestProduct) / 2] = {};
  if constexpr (V::kWeight == Element::kBf16) {
    SumUnscaled<V>(p, first_panel, control, cursor, sums);
  } else if constexpr (V::kTile == TileKind::kShort || (V::kPanelsEach == 1 && !V::kExpands)) {
    SumNarrow<V>(p, first_panel, control, cursor, sums[0]);
  } else if constexpr (kWidth <= kWidestProduct) {
    SumScaled<V>(p, first_panel, control, cursor, sums);
  } else {
    float beyond[(kWidth - kWidestProduct) / 2] = {};
    SumScaled<V>(p, first_panel, control, cursor, sums, beyond);
    write(0, kWidestProduct, beyond);
  }
#pragma unroll
  for (int i = 0; i < V::kPanelsEach; ++i) write(i, 0, sums[i]);
}

// Every tile takes the narrowest instruction that holds it, so hot and cold experts share a launch.
template <class V, int kWidth, int... kWider>
__device__ void MultiplyNarrowest(const Problem& p, int warpgroup, Control& control, Cursor& cursor,
                                  const Tile& tile) {
  if constexpr (kWidth < V::kMaxTokens) {
    if (tile.tokens > kWidth)
      return MultiplyNarrowest<V, kWider...>(p, warpgroup, control, cursor, tile);
  }
  MultiplyTile<V, kWidth>(p, warpgroup, control, cursor, tile);
}

template <class V>
__device__ void Consume(const Problem& p, int warpgroup, Control& control) {
  Cursor cursor = {.first_stage = HeldMmaAddress(StageAt(p, 0))};
  for (;; cursor.ring = cursor.ring.Next(p.tiling.stages)) {
    control.full[cursor.ring.slot].wait(cursor.ring.phase);
    const Tile tile = control.tasks[cursor.ring.slot];
    if (tile.tokens == 0) return;
    if constexpr (V::kTile == TileKind::kTurned) {
      MultiplyTurned<V>(p, warpgroup, control, cursor, tile);
    } else if constexpr (V::kTile == TileKind::kMedium) {
      MultiplyNarrowest<V, 64, 128, 192, 256>(p, warpgroup, control, cursor, tile);
    } else if constexpr (V::kTile == TileKind::kTall) {
      MultiplyNarrowest<V, 16, 32, 64, 96, 128>(p, warpgroup, control, cursor, tile);
    } else {
      MultiplyNarrowest<V, 8, 16, 32, 64>(p, warpgroup, control, cursor, tile);
    }
    Release<V>(p, control, cursor.ring.slot);  // What was read of it has gone into stores.
  }
}

}  // namespace waybill::cuda::gemm
