// A block's view of one row of the residual. Thread t holds piece t, or zeros beyond the row's end.
#pragma once

#include "cuda/rows/piece.cuh"
#include "cuda/rows/rows.h"

namespace waybill::cuda {

template <int kSize = kPieceSize>
__device__ bool HoldsPiece(int hidden) {
  return threadIdx.x < PiecesOf(hidden, kSize);
}

// Of this thread's first four values. Each further four are a quarter of a group on.
template <int kSize>
__device__ size_t OwnResidualOffset(int hidden, int row) {
  return Product(row, PaddedWidth(hidden)) + ResidualIndex(threadIdx.x * kSize);
}

template <int kSize = kPieceSize>
__device__ PieceOf<kSize> LoadResidual(const Residual& residual, int row) {
  PieceOf<kSize> x = {};
  if (!HoldsPiece<kSize>(residual.hidden)) return x;
  const float* own = residual.values + OwnResidualOffset<kSize>(residual.hidden, row);
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    reinterpret_cast<float4*>(x.values)[i] =
        __ldcg(reinterpret_cast<const float4*>(own + i * kGroupSize / 4));
  }
  return x;
}

template <int kSize>
__device__ void StoreResidual(const PieceOf<kSize>& x, float* values, int hidden, int row) {
  if (!HoldsPiece<kSize>(hidden)) return;
  float* own = values + OwnResidualOffset<kSize>(hidden, row);
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    *reinterpret_cast<float4*>(own + i * kGroupSize / 4) =
        reinterpret_cast<const float4*>(x.values)[i];
  }
}

// Zeros if there are no `outputs`.
template <int kSize = kPieceSize>
__device__ PackedPieceOf<kSize> LoadOutputs(const Bf16* outputs, int hidden, int row) {
  if (outputs == nullptr || !HoldsPiece<kSize>(hidden)) return {};
  return LoadBf16<kSize>(outputs + Product(row, PaddedWidth(hidden)), threadIdx.x);
}

template <int kSize>
__device__ void AddScaled(PieceOf<kSize>& x, float scale, const PieceOf<kSize>& y) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) x.values[i] = fmaf(scale, y.values[i], x.values[i]);
}

// A vector's padding in its arena is zero, and reaches past the last group.
template <int kSize = kPieceSize>
__device__ PieceOf<kSize> LoadNormWeights(const float* norm, int hidden) {
  if (norm == nullptr || !HoldsPiece<kSize>(hidden)) return {};
  return reinterpret_cast<const PieceOf<kSize>*>(norm)[threadIdx.x];
}

// The squares are added in runs of four, and then pairwise, whatever the size of a piece.
template <int kCount>
__device__ float SumSquares(const float* x) {
  if constexpr (kCount > 4)
    return SumSquares<kCount / 2>(x) + SumSquares<kCount / 2>(x + kCount / 2);
  else
    return fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0])));
}

__device__ inline float RmsFactor(float squares, const Residual& residual) {
  return __frsqrt_rn(squares / static_cast<float>(residual.hidden) + residual.norm_epsilon);
}

// Normalizes the row in place, and returns the factor that it took before the weights.
template <int kSize>
__device__ float RmsNorm(PieceOf<kSize>& x, const PieceOf<kSize>& weights,
                         const Residual& residual) {
  const float factor = RmsFactor(BlockReduce<WarpSum>(SumSquares<kSize>(x.values)), residual);
#pragma unroll
  for (int i = 0; i < kSize; ++i) x.values[i] = x.values[i] * factor * weights.values[i];
  return factor;
}

}  // namespace waybill::cuda
