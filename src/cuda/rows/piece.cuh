// Between GEMMs a block works on one row, and each thread on a piece of consecutive values. Pieces
// of 16 take the fewest instructions in all. With few rows the time is that of one thread, and
// pieces of 4 are used. Both give the same bits.
#pragma once

#include "cuda/layout.h"
#include "cuda/warp.cuh"
#include "quant/rounding.h"

namespace waybill::cuda {

constexpr int kPieceSize = 16;
constexpr int kSmallPiece = 4;
// Kernels give this as their bound with one block to an SM. Without that the compiler aims for 32
// registers, and gets there by awaiting each load before it starts the next.
constexpr int kMaxRowThreads = 1024;

constexpr int PiecesOf(int width, int size = kPieceSize) {
  return GroupsOf(width) * (kGroupSize / size);
}

constexpr int ThreadsForRow(int width, int size = kPieceSize) {
  const int pieces = PiecesOf(width, size);
  return pieces < kMaxRowThreads ? RoundUp(pieces, kWarp) : kMaxRowThreads;
}

// A rotation must lie within a warp.
constexpr bool WantsSmallPieces(int rows, int width, const Scheme& scheme) {
  return rows <= 64 && scheme.rotation <= kWarp * kSmallPiece &&
         PiecesOf(width, kSmallPiece) <= kMaxRowThreads;
}

template <int kSize>
struct alignas(16) PieceOf {
  float values[kSize];
};

// A piece as it is stored: bf16, or codes in the first half of the words.
template <int kSize>
struct alignas(16) PackedPieceOf {
  uint32_t words[kSize / 2];
  float scale;
};

using Piece = PieceOf<kPieceSize>;
using PackedPiece = PackedPieceOf<kPieceSize>;

// Moves words in the widest accesses. `at` gives the address of a byte, and is asked every 16.
// Loads go past L1, which may hold a row's earlier values until a kernel has waited.
template <int kWords, class At>
__device__ void LoadWords(uint32_t* words, At at) {
  using T =
      std::conditional_t<(kWords >= 4), uint4, std::conditional_t<kWords == 2, uint2, uint32_t>>;
#pragma unroll
  for (int i = 0; i < kWords * 4 / sizeof(T); ++i) {
    reinterpret_cast<T*>(words)[i] = __ldcg(reinterpret_cast<const T*>(at(i * 16)));
  }
}

template <int kWords, class At>
__device__ void StoreWords(const uint32_t* words, At at) {
  using T =
      std::conditional_t<(kWords >= 4), uint4, std::conditional_t<kWords == 2, uint2, uint32_t>>;
#pragma unroll
  for (int i = 0; i < kWords * 4 / sizeof(T); ++i) {
    *reinterpret_cast<T*>(at(i * 16)) = reinterpret_cast<const T*>(words)[i];
  }
}

template <int kSize = kPieceSize>
__device__ PackedPieceOf<kSize> LoadBf16(const Bf16* row, int piece) {
  PackedPieceOf<kSize> packed = {};
  LoadWords<kSize / 2>(packed.words, [&](int byte) { return row + piece * kSize + byte / 2; });
  return packed;
}

template <int kSize>
__device__ PieceOf<kSize> Widen(const PackedPieceOf<kSize>& packed) {
  PieceOf<kSize> piece;
#pragma unroll
  for (int i = 0; i < kSize / 2; ++i) {
    const float2 pair = UnpackBf16(packed.words[i]);
    piece.values[2 * i] = pair.x;
    piece.values[2 * i + 1] = pair.y;
  }
  return piece;
}

// Rotates the piece if the scheme asks, and returns its largest magnitude. By whole warps.
template <int kSize>
__device__ float RotateAndMeasure(PieceOf<kSize>& piece, const Scheme& scheme) {
  if (scheme.rotation > 0) Rotate(piece.values, scheme.rotation);
  float peak = 0;
#pragma unroll
  for (const float value : piece.values) peak = fmaxf(peak, fabsf(value));
  return peak;
}

template <int kSize>
__device__ float GroupPeak(float peak) {
  if constexpr (kGroupSize / kSize == kWarp) {
    peak = WarpPeak(peak);
  } else {
#pragma unroll
    for (int mask = 1; mask < kGroupSize / kSize; mask *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, mask));
    }
  }
  return peak;
}

template <int kSize>
__device__ PackedPieceOf<kSize> Pack(const PieceOf<kSize>& piece, Element element,
                                     float span_peak) {
  PackedPieceOf<kSize> packed = {};
  if (element == Element::kBf16) {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      packed.words[i] = PackBf16(piece.values[2 * i], piece.values[2 * i + 1]);
    }
    return packed;
  }
  const Scaling scaling = ScalingFor(element, span_peak, kActivationFloor);
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    packed.words[i] = PackCodes(element, piece.values + 4 * i, scaling.multiplier);
  }
  packed.scale = scaling.scale;
  return packed;
}

// By a whole block that holds whole groups, and the whole row if it has one scale. Threads beyond
// its end pass zeros.
template <int kSize>
__device__ PackedPieceOf<kSize> QuantizeHeldRow(PieceOf<kSize> piece, const RowBuffer& buffer) {
  const float peak = RotateAndMeasure(piece, buffer.scheme);
  return Pack(piece, buffer.scheme.activation,
              buffer.scales_whole_rows() ? BlockReduce<WarpPeak>(peak) : GroupPeak<kSize>(peak));
}

template <int kSize>
__device__ bool HoldsScale(const RowBuffer& buffer, int piece) {
  return buffer.scales_whole_rows() ? piece == 0 : piece % (kGroupSize / kSize) == 0;
}

// Stores a piece of a row of `buffer`'s kind, unless it lies beyond the end. `at` and `scale_of`
// give the addresses of the row's bytes and of its groups' scales.
template <int kSize, class At, class ScaleOf>
__device__ void StorePiece(const PackedPieceOf<kSize>& packed, const RowBuffer& buffer,
                           unsigned piece, At at, ScaleOf scale_of) {
  const unsigned first = piece * kSize;
  if (first >= buffer.groups * kGroupSize) return;
  if (buffer.scheme.activation == Element::kBf16) {
    return StoreWords<kSize / 2>(packed.words, [&](int byte) { return at(2 * first + byte); });
  }
  StoreWords<kSize / 4>(packed.words, [&](int byte) { return at(first + byte); });
  if (HoldsScale<kSize>(buffer, piece)) *scale_of(first / kGroupSize) = packed.scale;
}

template <int kSize>
__device__ void Store(const PackedPieceOf<kSize>& packed, const RowBuffer& buffer, int row,
                      int piece) {
  StorePiece(
      packed, buffer, piece, [&](unsigned byte) { return buffer.At(row, byte); },
      [&](unsigned group) { return buffer.scales + group * buffer.capacity + row; });
}

// Turns columns [first, end) of a bf16 row into a GEMM's input. By a whole block; requires whole
// groups and rotations, and the whole row if it has one scale.
template <int kSize = kPieceSize>
__device__ void QuantizeStoredRow(const Bf16* source, int first, int end, const RowBuffer& buffer,
                                  int row) {
  const int turn = static_cast<int>(blockDim.x) * kSize;
  const auto load = [&](int base) {
    const int own = base / kSize + static_cast<int>(threadIdx.x);
    return own * kSize < end ? Widen(LoadBf16<kSize>(source, own)) : PieceOf<kSize>{};
  };
  const bool needs_two_passes = buffer.scales_whole_rows() && end - first > turn;
  float row_peak = 0;
#pragma unroll 1
  for (int base = first + turn; needs_two_passes && base < end; base += turn) {
    PieceOf<kSize> piece = load(base);
    row_peak = fmaxf(row_peak, RotateAndMeasure(piece, buffer.scheme));
  }
#pragma unroll 1
  for (int base = first; base < end; base += turn) {
    PieceOf<kSize> piece = load(base);
    float peak = RotateAndMeasure(piece, buffer.scheme);
    if (!buffer.scales_whole_rows()) {
      peak = GroupPeak<kSize>(peak);
    } else {
      if (base == first) row_peak = BlockReduce<WarpPeak>(fmaxf(row_peak, peak));
      peak = row_peak;
    }
    const int own = base / kSize + static_cast<int>(threadIdx.x);
    if (own * kSize < end) Store(Pack(piece, buffer.scheme.activation, peak), buffer, row, own);
  }
}

}  // namespace waybill::cuda
