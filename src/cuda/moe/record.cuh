// The fields of one token's record. See RecordLayout.
#pragma once

#include "cuda/moe/routing.h"
#include "cuda/rows/piece.cuh"

namespace waybill::cuda {

class Record {
 public:
  __device__ Record(const Records& records, int index)
      : start_(records.runs.At(index)), layout_(records.layout) {}

  __device__ uint4* chunks() const { return reinterpret_cast<uint4*>(start_); }
  __device__ float* weights() const { return reinterpret_cast<float*>(start_ + layout_.weights); }
  __device__ ExpertId* experts() const {
    return reinterpret_cast<ExpertId*>(start_ + layout_.experts);
  }
  __device__ uint16_t& source() const {
    return *reinterpret_cast<uint16_t*>(start_ + layout_.source);
  }

  // Both are for pieces of a row of `buffer`'s kind, and do nothing beyond its end.
  template <int kSize>
  __device__ void Store(const PackedPieceOf<kSize>& packed, const RowBuffer& buffer,
                        int piece) const {
    StorePiece(
        packed, buffer, piece, [&](unsigned byte) { return start_ + byte; },
        [&](unsigned group) { return scales() + group; });
  }

  __device__ PackedPiece Load(const RowBuffer& buffer, int piece) const {
    PackedPiece packed = {};
    const int first = piece * kPieceSize;
    if (first >= buffer.groups * kGroupSize) return packed;
    if (buffer.scheme.activation == Element::kBf16) {
      return LoadBf16(reinterpret_cast<const Bf16*>(start_), piece);
    }
    LoadWords<kPieceSize / 4>(packed.words, [&](int) { return start_ + first; });
    if (HoldsScale<kPieceSize>(buffer, piece)) packed.scale = scales()[first / kGroupSize];
    return packed;
  }

 private:
  __device__ float* scales() const { return reinterpret_cast<float*>(start_ + layout_.scales); }

  std::byte* start_;
  const RecordLayout& layout_;
};

}  // namespace waybill::cuda
