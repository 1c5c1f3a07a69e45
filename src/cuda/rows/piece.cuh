// Between GEMMs a block works on one row, and each thread on a piece of 16 consecutive values.
// Eight lanes hold a group, and a piece of codes is one chunk of the swizzle.
#pragma once

#include "cuda/layout.h"
#include "cuda/warp.cuh"
#include "quant/rounding.h"

namespace waybill::cuda {

constexpr int kPieceSize = 16;
constexpr int kGroupPieces = kGroupSize / kPieceSize;
constexpr int kMaxRowThreads = 1024;

constexpr int PiecesOf(int width) { return GroupsOf(width) * kGroupPieces; }

constexpr int ThreadsForRow(int width) {
  return PiecesOf(width) < kMaxRowThreads ? RoundUp(PiecesOf(width), kWarp) : kMaxRowThreads;
}

struct Piece {
  float values[kPieceSize];
};

// A piece as it is stored: 16 codes in the first chunk, or 16 bf16 in both.
struct PackedPiece {
  uint4 chunks[2];
  float scale;

  __device__ uint32_t& word(int i) { return reinterpret_cast<uint32_t*>(chunks)[i]; }
};

// Rows are read past L1, which may hold their last layer's values until a kernel has waited.
__device__ inline PackedPiece LoadBf16(const Bf16* row, int piece) {
  const auto* own = reinterpret_cast<const uint4*>(row) + 2 * piece;
  return {{__ldcg(own), __ldcg(own + 1)}};
}

__device__ inline Piece Widen(PackedPiece packed) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < kPieceSize / 2; ++i) {
    const float2 pair = UnpackBf16(packed.word(i));
    piece.values[2 * i] = pair.x;
    piece.values[2 * i + 1] = pair.y;
  }
  return piece;
}

// Reads quarters that lie `stride` floats apart.
__device__ inline Piece LoadFloats(const float* first, int stride) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<float4*>(piece.values)[i] =
        __ldcg(reinterpret_cast<const float4*>(first + i * stride));
  }
  return piece;
}

// Rotates the piece if the scheme asks, and returns its largest magnitude. By whole warps.
__device__ inline float RotateAndMeasure(Piece& piece, const Scheme& scheme) {
  if (scheme.rotation > 0) Rotate(piece.values, scheme.rotation);
  float peak = 0;
#pragma unroll
  for (const float value : piece.values) peak = fmaxf(peak, fabsf(value));
  return peak;
}

__device__ inline float GroupPeak(float peak) {
#pragma unroll
  for (int mask = 1; mask < kGroupPieces; mask *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, mask));
  }
  return peak;
}

__device__ inline PackedPiece Pack(const Piece& piece, Element element, float span_peak) {
  PackedPiece packed = {};
  if (element == Element::kBf16) {
#pragma unroll
    for (int i = 0; i < kPieceSize / 2; ++i) {
      packed.word(i) = PackBf16(piece.values[2 * i], piece.values[2 * i + 1]);
    }
    return packed;
  }
  const Scaling scaling = ScalingFor(element, span_peak, kActivationFloor);
#pragma unroll
  for (int i = 0; i < kPieceSize / 4; ++i) {
    packed.word(i) = PackCodes(element, piece.values + 4 * i, scaling.multiplier);
  }
  packed.scale = scaling.scale;
  return packed;
}

// By a whole block that holds a whole row. Threads beyond its end pass zeros.
__device__ inline PackedPiece QuantizeHeldRow(Piece piece, const RowBuffer& buffer) {
  const float peak = RotateAndMeasure(piece, buffer.scheme);
  return Pack(piece, buffer.scheme.activation,
              buffer.scales_whole_rows() ? BlockReduce<WarpPeak>(peak) : GroupPeak(peak));
}

__device__ inline bool HoldsScale(const RowBuffer& buffer, int piece) {
  return buffer.scales_whole_rows() ? piece == 0 : piece % kGroupPieces == 0;
}

__device__ inline void Store(const PackedPiece& packed, const RowBuffer& buffer, int row,
                             int piece) {
  if (piece >= buffer.groups * kGroupPieces) return;
  if (buffer.scheme.activation == Element::kBf16) {
    *reinterpret_cast<uint4*>(buffer.At(row, piece * 32)) = packed.chunks[0];
    *reinterpret_cast<uint4*>(buffer.At(row, piece * 32 + 16)) = packed.chunks[1];
    return;
  }
  *reinterpret_cast<uint4*>(buffer.At(row, piece * 16)) = packed.chunks[0];
  if (HoldsScale(buffer, piece)) {
    buffer.scales[Product(piece / kGroupPieces, buffer.capacity) + row] = packed.scale;
  }
}

// Turns pieces [first, end) of a bf16 row into a GEMM's input. By a whole block; requires whole
// groups and rotations, and the whole row if it has one scale.
__device__ inline void QuantizeStoredRow(const Bf16* source, int first, int end,
                                         const RowBuffer& buffer, int row) {
  const int threads = static_cast<int>(blockDim.x);
  const auto load = [&](int base, Piece& piece) {
    const int own = base + static_cast<int>(threadIdx.x);
    piece = own < end ? Widen(LoadBf16(source, own)) : Piece{};
    return RotateAndMeasure(piece, buffer.scheme);
  };
  Piece piece;
  float row_peak = 0;
  if (buffer.scales_whole_rows()) {
    // Backwards, which leaves the first piece loaded: most rows have no other.
    for (int base = first + (end - first - 1) / threads * threads; base >= first; base -= threads) {
      row_peak = fmaxf(row_peak, load(base, piece));
    }
    row_peak = BlockReduce<WarpPeak>(row_peak);
  }
  for (int base = first; base < end; base += threads) {
    float peak = row_peak;
    if (!buffer.scales_whole_rows()) {
      peak = GroupPeak(load(base, piece));
    } else if (base > first) {
      load(base, piece);
    }
    const int own = base + static_cast<int>(threadIdx.x);
    if (own < end) Store(Pack(piece, buffer.scheme.activation, peak), buffer, row, own);
  }
}

}  // namespace waybill::cuda
