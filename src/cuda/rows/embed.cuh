// What a row starts from: its token's embedding and its position's turns. By a whole block.
#pragma once

#include "cuda/rows/residual.cuh"

namespace waybill::cuda {

__device__ inline Piece LoadEmbedding(const Matrix& table, TokenId token) {
  if (!HoldsPiece(table.shape.inputs)) return {};
  PackedPiece packed;
  LoadWords<kPieceSize / 2>(packed.words, [&](int byte) {
    return table.data + CodeOffset(table.shape, token, threadIdx.x * kPieceSize + byte / 2);
  });
  return Widen(packed);
}

__device__ inline void WriteTurns(const Turns& turns, int row, RopePosition where,
                                  int spatial_pairs = 0) {
  for (int pair = threadIdx.x; pair < turns.pairs; pair += blockDim.x) {
    const int position = where.ForPair(pair, spatial_pairs);
    float sine, cosine;
    sincosf(static_cast<float>(position) * turns.frequencies[pair], &sine, &cosine);
    turns.values[row * turns.pairs + pair] = {cosine * turns.magnitude, sine * turns.magnitude};
  }
}

// By the whole grid.
__device__ inline void Clear(std::span<int> counts) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < counts.size();
       i += gridDim.x * blockDim.x) {
    counts.data()[i] = 0;
  }
}

}  // namespace waybill::cuda
