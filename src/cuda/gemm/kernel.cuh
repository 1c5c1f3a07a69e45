#pragma once

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/producer.cuh"
#include "cuda/launch.cuh"

namespace waybill::cuda {
namespace gemm {

template <Element kWeight, Span kSpan>
__global__ __launch_bounds__(kWarpgroup + kWarp,
                             4) void ShortGemm(const __grid_constant__ Problem p) {
  using V = Variant<kWeight, kSpan, kShortTile.warpgroups, kShortTile.panels_each>;
  Control& control = Control::Make(4);
  if (WarpIndex() == 4) {
    Produce<V>(p, control);
  } else {
    Consume<V>(p, 0, control);
  }
}

// The producer's warpgroup exists to give its registers to the other two.
template <Element kWeight, Span kSpan>
__global__ __launch_bounds__(3 * kWarpgroup, 1) void TallGemm(const __grid_constant__ Problem p) {
  using V = Variant<kWeight, kSpan, kTallTile.warpgroups, kTallTile.panels_each>;
  Control& control = Control::Make(8);
  const int warp = WarpIndex();
  if (warp >= 8) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 8) Produce<V>(p, control);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consume<V>(p, warp / 4, control);
  }
}

template <Element kWeight, Span kSpan>
void LaunchVariant(const Problem& p, cudaStream_t stream) {
  const bool tall = p.tiling.tile == kTallTile;
  Launch(tall ? TallGemm<kWeight, kSpan> : ShortGemm<kWeight, kSpan>,
         {dim3(p.tiling.blocks), dim3(tall ? 3 * kWarpgroup : kWarpgroup + kWarp),
          static_cast<size_t>(p.tiling.shared_bytes)},
         stream, p);
}

}  // namespace gemm

template <Element kWeight>
void LaunchGemm(const Gemm& gemm, const Tiling& tiling, cudaStream_t stream) {
  const MatrixShape& shape = gemm.weights.shape;
  const gemm::Problem p = {gemm, tiling, PackedRows(shape) / kPanelRows, PackedSlabs(shape)};
  if constexpr (kWeight != Element::kBf16) {
    if (gemm.input.scales_whole_rows()) return gemm::LaunchVariant<kWeight, Span::kRow>(p, stream);
  }
  gemm::LaunchVariant<kWeight, Span::kGroup>(p, stream);
}

}  // namespace waybill::cuda
