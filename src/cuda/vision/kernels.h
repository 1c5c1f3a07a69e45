// The vision tower's kernels, which lie between its GEMMs. None overlaps the kernel before it. Each
// writes its RowBuffer in bf16, with zeros up to the end of the last group.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "cuda/layout.h"
#include "device/vision.h"

namespace waybill::cuda {

// What a GEMM wrote.
struct TowerRows {
  Bf16* values = nullptr;
  int count = 0;
  int width = 0;

  constexpr const Bf16* Row(int row) const { return values + Product(row, PaddedWidth(width)); }
};

void CutPatches(const uint8_t* rgb, int cell_columns, int patches, const RowBuffer& out,
                cudaStream_t stream);

struct LayerNormArguments {
  TowerRows rows;
  float* residual;  // [row][rows.width]
  ToResidual effect;
  LayerNorm norm;
  float epsilon;
  NextRows next;
  RowBuffer out;
};

void NormalizeTowerRows(const LayerNormArguments& arguments, cudaStream_t stream);

void ActivateTowerRows(const TowerRows& rows, Activation activation, const RowBuffer& out,
                       cudaStream_t stream);

// The rows' RMS norm, laid out as the decoder's residual.
void WriteFeatures(const TowerRows& rows, const float* norm, float epsilon, float* features,
                   cudaStream_t stream);

// A block's queries. Patches are padded to whole ones with zeros.
constexpr int kPatchTile = 128;

// ERNIE's heads have 80 elements, and others are padded with zeros.
constexpr int PaddedPatchHead(int head_dim) { return head_dim <= 80 ? 80 : kMaxHeadDim; }

struct PatchAttention {
  TowerRows qkv;
  int heads;
  int head_dim;
  int cell_columns;
  std::array<float, kMaxHeadDim / 4> frequencies;
  Bf16* by_head;  // Scratch: [q, k, v][head][padded patch][padded element]
  // It must have held rows of the same count and width last, since their zeros are left in place.
  RowBuffer out;

  constexpr int padded_patches() const { return RoundUp(qkv.count, kPatchTile); }
  constexpr Bf16* Head(int part, int head, int patch) const {
    return by_head +
           (Product(part * heads + head, padded_patches()) + patch) * PaddedPatchHead(head_dim);
  }
};

void AttendPatches(const PatchAttention& arguments, cudaStream_t stream);

}  // namespace waybill::cuda
