// One panel of weights times one stage's tokens, for each pair of types.
#pragma once

#include "cuda/gemm/problem.cuh"

namespace waybill::cuda::gemm {

// A thread's share of a panel that must be expanded in registers: as stored, and as wgmma takes it.
// Both are unused where wgmma reads the panel from shared memory.
template <class V>
struct Stored {
  uint32_t words[V::kWeight == Element::kInt4 ? 8 : 16];
};

template <class V>
struct Fragments {
  uint32_t words[4 * V::kSteps];
};

template <class V>
__device__ Stored<V> LoadStored(const std::byte* stage, int panel) {
  const std::byte* codes = stage + panel * PanelCodeBytes(V::kWeight);
  Stored<V> stored = {};
  if constexpr (V::kWeight == Element::kInt4) {
    const auto* own = reinterpret_cast<const uint4*>(codes) + threadIdx.x % kWarpgroup;
    reinterpret_cast<uint4*>(stored.words)[0] = own[0];
    reinterpret_cast<uint4*>(stored.words)[1] = own[kWarpgroup];
  } else if constexpr (V::kExpands) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      stored.words[i] = *reinterpret_cast<const uint32_t*>(
          codes + Swizzled(OwnRow() + i % 2 * 8, i / 2 * 16 + Lane() % 4 * 4));
    }
  }
  return stored;
}

__device__ inline uint32_t SubtractBf16(uint32_t a, uint32_t b) {
  asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// See ToNibble() and StoredInput(). The bf16 0x4300 + n is 128 + n, for n up to 128.
template <class V>
__device__ void Expand(const Stored<V>& stored, Fragments<V>& fragments) {
  if constexpr (V::kExpands) {
    constexpr uint32_t k128 = 0x43004300;
#pragma unroll
    for (int i = 0; i < 4 * V::kSteps; ++i) {
      uint32_t& word = fragments.words[i];
      if constexpr (V::kActivation == Element::kE4m3) {
        const uint32_t x = stored.words[i / 2] >> i % 2 * 4;
        word = (x & 0x0f0f0f0f) + (x & 0x01010101) * 129;
      } else if constexpr (V::kActivation == Element::kInt8) {
        word = stored.words[i / 2] << (1 - i % 2) * 4 & 0xf0f0f0f0;
      } else if constexpr (V::kWeight == Element::kInt4) {
        word = SubtractBf16((stored.words[i / 4] >> i % 4 * 4 & 0x000f000f) | k128, 0x43084308);
      } else {
        const uint32_t x = stored.words[i / 4 * 2 + i % 2] >> i / 2 % 2 * 8;
        word = SubtractBf16((x & 0x007f007f) | k128, (x & 0x00800080) | k128);
      }
    }
    Pin(fragments.words);
  }
}

// Where one product's operands are.
struct Operands {
  const std::byte* stage;
  uint32_t mma_stage;  // The same, as an MmaAddress().
  int panel;
  int first_token = 0;
};

// A consumer's hold on the ring.
struct Cursor {
  Ring ring;
  uint32_t first_stage;  // An MmaAddress().

  __device__ Operands At(const Problem& p, int slot, int panel) const {
    return {StageAt(p, slot),
            first_stage + slot * (static_cast<unsigned>(p.tiling.stage_bytes) / 16), panel};
  }
};

// Starts step `k` of a product. Each takes 32 bytes of every token.
template <class V, int kCount>
__device__ void StartStep(const Problem& p, const Operands& at, const Fragments<V>& fragments,
                          int k, typename V::Dot (&dots)[kCount], bool accumulate) {
  constexpr bool kBf16 = V::kActivation == Element::kBf16;
  constexpr bool kInt8 = V::kActivation == Element::kInt8;
  using T = std::conditional_t<kBf16, cute::bfloat16_t,
                               std::conditional_t<kInt8, int8_t, cute::float_e4m3_t>>;
  using Sum = std::conditional_t<kInt8, int32_t, float>;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::Int<kBf16 ? 16 : 32>>;
  const int first_row = at.first_token + k / 4 * p.tiling.tokens;
  const uint64_t tokens =
      Descriptor(at.mma_stage + V::kTokens / 16 + first_row * (kSlabBytes / 16) + k % 4 * 2);
  if constexpr (V::kExpands) {
    const uint32_t* a = fragments.words + 4 * k;
    StartMma<decltype(gmma::rs_op_selector<T, T, Sum, Shape>())>(dots, accumulate, a[0], a[1], a[2],
                                                                 a[3], tokens);
  } else {
    const uint64_t weights =
        Descriptor(at.mma_stage + at.panel * (PanelCodeBytes(V::kWeight) / 16) + 2 * k);
    StartMma<decltype(gmma::ss_op_selector<T, T, Sum, Shape>())>(dots, accumulate, weights, tokens);
  }
}

__device__ inline float ToSum(float dot) { return dot; }

// Exact below 2^22, and quicker than the conversion.
__device__ inline float ToSum(uint32_t dot) {
  return __uint_as_float(dot + __float_as_uint(0x1.8p23f)) - 0x1.8p23f;
}

template <class V>
__device__ float2 LoadWeightScales(const Operands& at) {
  return reinterpret_cast<const float2*>(
      at.stage + V::kWeightScales)[at.panel * kPanelRows / 2 + threadIdx.x % kWarpgroup / 4];
}

// Adds one group's finished dots, scaled, to the sums.
template <class V, int kCount>
__device__ void Promote(const Operands& at, float2 weight_scales, typename V::Dot (&dots)[kCount],
                        float (&sums)[kCount]) {
  const auto* token_scales =
      reinterpret_cast<const float2*>(at.stage + V::kTokenScales) + at.first_token / 2 + Lane() % 4;
  Pin(dots);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float scale = i / 2 % 2 == 1 ? weight_scales.y : weight_scales.x;
    if constexpr (V::kScalesGroups) {
      const float2 both = token_scales[i / 4 * 4];
      scale *= i % 2 == 1 ? both.y : both.x;
    }
    sums[i] = fmaf(ToSum(dots[i]), scale, sums[i]);
  }
}

// A whole product and its promotion. `meanwhile` runs while the tensor cores work.
template <class V, int kCount, class Meanwhile>
__device__ void AddProduct(const Problem& p, const Operands& at, const Fragments<V>& fragments,
                           float (&sums)[kCount], Meanwhile meanwhile) {
  typename V::Dot dots[kCount];
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < V::kSteps; ++k) StartStep<V>(p, at, fragments, k, dots, k > 0);
  cute::warpgroup_commit_batch();
  meanwhile();
  const float2 weight_scales = LoadWeightScales<V>(at);
  cute::warpgroup_wait<0>();
  Promote<V>(at, weight_scales, dots, sums);
}

}  // namespace waybill::cuda::gemm
