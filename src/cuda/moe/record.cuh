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
  __device__ void Store(const PackedPiece& packed, const RowBuffer& buffer, int piece) const {
    if (piece >= buffer.groups * kGroupPieces) return;
    if (buffer.scheme.activation == Element::kBf16) {
      chunks()[2 * piece] = packed.chunks[0];
      chunks()[2 * piece + 1] = packed.chunks[1];
      return;
    }
    chunks()[piece] = packed.chunks[0];
    if (HoldsScale(buffer, piece)) scales()[piece / kGroupPieces] = packed.scale;
  }

  __device__ PackedPiece Load(const RowBuffer& buffer, int piece) const {
    if (piece >= buffer.groups * kGroupPieces) return {};
    if (buffer.scheme.activation == Element::kBf16) {
      return {{chunks()[2 * piece], chunks()[2 * piece + 1]}};
    }
    return {{chunks()[piece]}, HoldsScale(buffer, piece) ? scales()[piece / kGroupPieces] : 0};
  }

 private:
  __device__ float* scales() const { return reinterpret_cast<float*>(start_ + layout_.scales); }

  std::byte* start_;
  const RecordLayout& layout_;
};

}  // namespace waybill::cuda
