// A block's view of one row of the residual. Thread t holds piece t, or zeros beyond the row's end.
#pragma once

#include "cuda/rows/piece.cuh"
#include "cuda/rows/rows.h"

namespace waybill::cuda {

__device__ inline bool HoldsPiece(int hidden) { return threadIdx.x < PiecesOf(hidden); }

__device__ inline size_t OwnResidualOffset(int hidden, int row) {
  return Product(row, PaddedWidth(hidden)) + ResidualIndex(threadIdx.x * kPieceSize);
}

__device__ inline Piece LoadResidual(const Residual& residual, int row) {
  if (!HoldsPiece(residual.hidden)) return {};
  return LoadFloats(residual.values + OwnResidualOffset(residual.hidden, row), kGroupSize / 4);
}

__device__ inline void StoreResidual(const Piece& x, float* values, int hidden, int row) {
  if (!HoldsPiece(hidden)) return;
  auto* own = reinterpret_cast<float4*>(values + OwnResidualOffset(hidden, row));
#pragma unroll
  for (int i = 0; i < 4; ++i) own[i * kGroupPieces] = reinterpret_cast<const float4*>(x.values)[i];
}

__device__ inline PackedPiece LoadPending(const Residual& residual, int row) {
  if (residual.pending == nullptr || !HoldsPiece(residual.hidden)) return {};
  return LoadBf16(residual.pending + Product(row, PaddedWidth(residual.hidden)), threadIdx.x);
}

__device__ inline void AddScaled(Piece& x, float scale, const Piece& y) {
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) x.values[i] = fmaf(scale, y.values[i], x.values[i]);
}

// A vector's padding in its arena is zero, and reaches past the last group.
__device__ inline Piece LoadNormWeights(const float* norm, int hidden) {
  if (norm == nullptr || !HoldsPiece(hidden)) return {};
  Piece weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<float4*>(weights.values)[i] =
        reinterpret_cast<const float4*>(norm)[4 * threadIdx.x + i];
  }
  return weights;
}

// Normalizes the row in place, and returns the factor that it took before the weights.
__device__ inline float RmsNorm(Piece& x, const Piece& weights, const Residual& residual) {
  float squares = 0;
#pragma unroll
  for (const float value : x.values) squares = fmaf(value, value, squares);
  const float mean = BlockReduce<WarpSum>(squares) / static_cast<float>(residual.hidden);
  const float factor = __frsqrt_rn(mean + residual.norm_epsilon);
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) x.values[i] = x.values[i] * factor * weights.values[i];
  return factor;
}

}  // namespace waybill::cuda
