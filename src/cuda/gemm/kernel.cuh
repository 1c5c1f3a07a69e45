#pragma once

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/producer.cuh"
#include "cuda/launch.cuh"

namespace waybill::cuda {
namespace gemm {

template <class V>
__global__ __launch_bounds__(kWarpgroup + kWarp,
                             4) void SmallGemm(const __grid_constant__ Problem p) {
  Control& control = Control::Make(kWarpgroup);
  if (WarpIndex() == 4) {
    Produce<V>(p, control);
  } else {
    Consume<V>(p, 0, control);
  }
}

// The producer's warpgroup exists to give its registers to the other two.
template <class V>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void LargeGemm(const __grid_constant__ Problem p) {
  Control& control = Control::Make(2 * kWarpgroup + (IsPaired<V>(p) ? 8 : 0));
  if (IsPaired<V>(p)) Pair::Meet();
  const int warp = WarpIndex();
  if (warp >= 8) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 8) Produce<V>(p, control);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consume<V>(p, warp / 4, control);
  }
}

template <class V>
void LaunchIfChosen(const Problem& p, cudaStream_t stream) {
  if (p.tiling.tile != V::kTile) return;
  const dim3 grid(p.tiling.blocks);
  const auto shared_bytes = static_cast<size_t>(p.tiling.shared_bytes);
  if constexpr (V::kTile == TileKind::kShort) {
    Launch(SmallGemm<V>, {grid, dim3(kWarpgroup + kWarp), shared_bytes}, stream, p);
  } else if constexpr (V::kExists) {
    const auto cluster = static_cast<unsigned>(p.tiling.cluster);
    Launch(LargeGemm<V>, {grid, dim3(3 * kWarpgroup), shared_bytes, cluster}, stream, p);
  }
}

template <Element kWeight, Element kActivation, Span kSpan>
void LaunchTiles(const Problem& p, cudaStream_t stream) {
  LaunchIfChosen<Variant<kWeight, kActivation, kSpan, TileKind::kShort>>(p, stream);
  LaunchIfChosen<Variant<kWeight, kActivation, kSpan, TileKind::kMedium>>(p, stream);
  LaunchIfChosen<Variant<kWeight, kActivation, kSpan, TileKind::kTall>>(p, stream);
  LaunchIfChosen<Variant<kWeight, kActivation, kSpan, TileKind::kTurned>>(p, stream);
}

}  // namespace gemm

template <Element kWeight, Element kActivation>
void LaunchGemm(const Gemm& gemm, const Tiling& tiling, cudaStream_t stream) {
  const MatrixShape& shape = gemm.weights.shape;
  const int panels = PackedRows(shape) / kPanelRows;
  const gemm::Problem p = {gemm, tiling, panels, PackedSlabs(shape),
                           panels / tiling.cluster_panels()};
  if constexpr (kActivation != Element::kBf16) {
    if (gemm.input.scales_whole_rows()) {
      return gemm::LaunchTiles<kWeight, kActivation, Span::kRow>(p, stream);
    }
  }
  gemm::LaunchTiles<kWeight, kActivation, Span::kGroup>(p, stream);
}

}  // namespace waybill::cuda
