// From a panel's sums to rows in global memory. The sums are [output][token], so they are
// transposed through shared memory.
#pragma once

#include <numbers>

#include "cuda/gemm/problem.cuh"

namespace waybill::cuda::gemm {

// Which panel of the matrix a warpgroup is writing, and for which rows.
struct PanelTarget {
  int warpgroup, panel, first_row, tokens;
};

__device__ inline void SyncWarpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroup) : "memory");
}

__device__ inline float BiasOf(const Gemm& gemm, int panel, int row) {
  if (gemm.output.bias == nullptr) return 0;
  const MatrixShape& shape = gemm.weights.shape;
  if (shape.role != MatrixRole::kGated) {
    const int output = panel * kPanelRows + row;
    return output < shape.outputs() ? gemm.output.bias[output] : 0;
  }
  const int output = panel * kGatedRows + row % kGatedRows;
  const int width = shape.part_outputs[0];
  return output < width ? gemm.output.bias[row / kGatedRows * width + output] : 0;
}

__device__ inline uint32_t SwiGlu(uint32_t gates, uint32_t ups) {
  const float2 gate = UnpackBf16(gates);
  const float2 up = UnpackBf16(ups);
  const auto silu = [](float x) {
    return x * Reciprocal(1 + Exp2(x * -std::numbers::log2e_v<float>));
  };
  return PackBf16(silu(gate.x) * up.x, silu(gate.y) * up.y);
}

template <int kTokens, bool kGated>
__device__ void WriteChunks(const Problem& p, const PanelTarget& target, int first_token) {
  constexpr int kChunks = kGated ? 4 : 8;  // Of 16 bytes, that a panel makes in each row.
  constexpr int kAtOnce = kWarpgroup / kChunks;
  constexpr int kTurns = CeilDiv(kTokens, kAtOnce);
  const int chunk = threadIdx.x % kChunks;
  const int token = threadIdx.x % kWarpgroup / kChunks;
  const auto staged = [&](int turn, int first_chunk) {
    const int row = (token + turn * kAtOnce) % kTokens;
    return *reinterpret_cast<const uint4*>(StagingOf(p, target.warpgroup) +
                                           Swizzled(row, (first_chunk + chunk) * 16));
  };
  uint4 values[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    uint4& own = values[turn] = staged(turn, 0);
    if constexpr (kGated) {
      const uint4 up = staged(turn, kChunks);
      own = {SwiGlu(own.x, up.x), SwiGlu(own.y, up.y), SwiGlu(own.z, up.z), SwiGlu(own.w, up.w)};
    }
  }
  const size_t row = target.first_row + first_token + token;
  uint4* out = reinterpret_cast<uint4*>(p.gemm.output.values) +
               (row * p.panels + target.panel) * kChunks + chunk;
  const int left = min(kTokens, target.tokens - first_token) - token;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn, out += kWarpgroup * p.panels) {
    if (turn * kAtOnce < left) *out = values[turn];
  }
}

// Writes the kTokens staged tokens, which start at `first_token` of the tile.
template <int kTokens>
__device__ void WriteStaged(const Problem& p, const PanelTarget& target, int first_token) {
  if (p.gemm.weights.shape.role == MatrixRole::kGated) {
    WriteChunks<kTokens, true>(p, target, first_token);
  } else {
    WriteChunks<kTokens, false>(p, target, first_token);
  }
}

template <class V, int kCount>
__device__ void WriteRows(const Problem& p, const PanelTarget& target, const std::byte* stage,
                          const float (&sums)[kCount]) {
  constexpr float kUnit = CodeUnit(V::scheme());
  constexpr int kTokens = 2 * kCount;
  const float bias[2] = {BiasOf(p.gemm, target.panel, OwnRow()),
                         BiasOf(p.gemm, target.panel, OwnRow() + 8)};
  const auto* token_scales = reinterpret_cast<const float2*>(stage + V::kTokenScales) + Lane() % 4;
  const auto* row_weights = reinterpret_cast<const float2*>(stage + V::kRowWeights) + Lane() % 4;
  const int chunk = threadIdx.x % kWarpgroup / kWarp * 2 + Lane() / 8 % 2;
  const uint32_t staging = cute::cast_smem_ptr_to_uint(StagingOf(p, target.warpgroup)) +
                           Swizzled(Lane() % 8, chunk * 16);
  constexpr int kStaged = std::min(kTokens, +kStagedTokens);
#pragma unroll
  for (int first = 0; first < kTokens; first += kStaged) {
    // All are rounded before the first is stored, so that no load of a scale waits for a store.
    uint32_t pairs[kStaged / 8][2];
#pragma unroll
    for (int token = first; token < kTokens && token < first + kStaged; token += 8) {
      float2 scale = V::kScalesRows ? token_scales[token / 2] : float2{1, 1};
      scale = {scale.x * kUnit, scale.y * kUnit};
      const float2 weight =
          p.gemm.output.row_weights != nullptr ? row_weights[token / 2] : float2{1, 1};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* two = sums + token / 2 + 2 * half;
        pairs[(token - first) / 8][half] = PackBf16(fmaf(two[0], scale.x, bias[half]) * weight.x,
                                                    fmaf(two[1], scale.y, bias[half]) * weight.y);
      }
    }
    SyncWarpgroup(target.warpgroup);
#pragma unroll
    for (int i = 0; i < kStaged / 8 && first + 8 * i < kTokens; ++i) {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                       staging + 8 * i * kSlabBytes),
                   "r"(pairs[i][0]), "r"(pairs[i][1])
                   : "memory");
    }
    SyncWarpgroup(target.warpgroup);
    WriteStaged<kStaged>(p, target, first);
  }
}

// Eight lanes write one whole sector, so fp32 needs no transpose.
template <class V, int kCount>
__device__ void WriteLogits(const Problem& p, const PanelTarget& target, const std::byte* stage,
                            const float (&sums)[kCount]) {
  const int stride = p.panels * kPanelRows;
  const int first_token = Lane() % 4 * 2;
  float* out = p.gemm.output.logits + Product(target.first_row + first_token, stride) +
               target.panel * kPanelRows + OwnRow();
#pragma unroll
  for (int n = 0; n < kCount / 2; ++n) {
    const int token = first_token + n / 2 * 8 + n % 2;
    if (token < target.tokens) {
      float scale = p.gemm.output.logit_scale;
      if (V::kScalesRows) scale *= reinterpret_cast<const float*>(stage + V::kTokenScales)[token];
      out[0] = sums[n / 2 * 4 + n % 2] * scale;
      out[8] = sums[n / 2 * 4 + n % 2 + 2] * scale;
    }
    out += (n % 2 == 1 ? 7 : 1) * stride;  // Stepping a pointer keeps the offsets out of registers.
  }
}

// `stage` is the tile's last, moved on by a float for each of its tokens before the target's.
template <class V, int kCount>
__device__ void WritePanel(const Problem& p, const PanelTarget& target, const std::byte* stage,
                           const float (&sums)[kCount]) {
  if constexpr (V::kWeight != Element::kInt4) {
    if (p.gemm.output.logits != nullptr) return WriteLogits<V>(p, target, stage, sums);
  }
  WriteRows<V>(p, target, stage, sums);
}

}  // namespace waybill::cuda::gemm
