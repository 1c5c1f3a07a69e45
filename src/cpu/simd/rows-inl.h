// What is done to one row on its way into a GEMM.
#if defined(WAYBILL_CPU_SIMD_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_ROWS_INL_H_
#undef WAYBILL_CPU_SIMD_ROWS_INL_H_
#else
#define WAYBILL_CPU_SIMD_ROWS_INL_H_
#endif

#include <cmath>

#include "cpu/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

inline void Embed(const PackedMatrix& table, TokenId token, float scale, float* out) {
  const Ints lines = hn::Mul(hn::Iota(kI32, 0), hn::Set(kI32, kStripWidth));
  for (int group = 0; group < table.groups; ++group) {
    const uint32_t* column = table.Words(0, token, group);
    float values[kGroupSize];
    for (int k = 0; k < kGroupSize; k += 2 * kLanes) {
      const Words pairs = hn::GatherIndex(kU32, column + Product(k / 2, kStripWidth), lines);
      hn::StoreInterleaved2(hn::Mul(Decode<Format::kBf16>(pairs, 0), Splat(scale)),
                            hn::Mul(Decode<Format::kBf16>(pairs, 1), Splat(scale)), kF32,
                            values + k);
    }
    const int first = group * kGroupSize;
    std::copy_n(values, std::min(kGroupSize, table.shape.inputs - first), out + first);
  }
}

// RMS norm. `out` may be the row itself.
inline void Normalize(std::span<const float> row, const float* weights, float epsilon, float* out) {
  const int size = static_cast<int>(row.size());
  const double squares = SumOf(size, [&](int i) HWY_ATTR {
    const Floats x = LoadAt(row.data(), i, size);
    return hn::Mul(x, x);
  });
  const Floats factor = Splat(static_cast<float>(1 / std::sqrt(squares / size + epsilon)));
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = hn::Mul(LoadAt(row.data(), i, size), factor);
    StoreAt(hn::Mul(x, LoadAt(weights, i, size)), out, i, size);
  }
}

inline void ReadInputs(const float* row, const MatrixShape& shape, int group, float* values) {
  const auto read = [&](int source, float* out) HWY_ATTR {
    const float* first = row + Product(source, kGroupSize);
    const int count = shape.inputs - source * kGroupSize;
    if (count >= kGroupSize) {
      HWY_UNROLL(16)
      for (int k = 0; k < kGroupSize; k += kLanes) {
        hn::StoreU(hn::LoadU(kF32, first + k), kF32, out + k);
      }
    } else {
      std::fill(std::copy_n(first, count, out), out + kGroupSize, 0.0f);
    }
  };
  ReadRotated(read, group, shape.scheme.rotation, values);
}

inline void StoreUnscaled(const float* values, bool rounded, FloatGroup& out) {
  for (int k = 0; k < kGroupSize; k += kLanes) {
    const Floats x = hn::LoadU(kF32, values + k);
    hn::StoreU(rounded ? RoundBf16(x) : x, kF32, out.codes + k);
  }
  out.scales = {};
}

inline void StoreE4m3(const float* values, float peak, Span span, FloatGroup& out) {
  const Scaling scaling = ScalingFor(Element::kE4m3, peak, kActivationFloor);
  for (int k = 0; k < kGroupSize; k += kLanes) {
    const Floats x = hn::Mul(hn::LoadU(kF32, values + k), Splat(scaling.multiplier));
    hn::StoreU(RoundE4m3(x), kF32, out.codes + k);
  }
  out.scales = RowScales::Of(scaling.scale, span);
}

// Fills in what follows from a group's codes.
inline void SumCodes(IntGroup& group) {
  constexpr int kHalf = kGroupSize / 2;
  const hn::ScalableTag<int8_t> i8;
  const Words low_bytes = SplatBits(0x00ff00ff);
  group.code_sum = 0;
  for (int half = 0; half < 2; ++half) {
    // With 128 added the codes are positive, so a word's two halves can be summed together.
    Words sums = hn::Zero(kU32);
    for (int k = half * kHalf; k < (half + 1) * kHalf; k += 4 * kLanes) {
      const Words raised =
          hn::Xor(hn::BitCast(kU32, hn::LoadU(i8, group.codes + k)), SplatBits(0x80808080));
      sums = hn::Add(
          sums, hn::Add(hn::And(raised, low_bytes), hn::And(hn::ShiftRight<8>(raised), low_bytes)));
    }
    const uint32_t both = hn::ReduceSum(kU32, sums);
    const int first = static_cast<int>(both & 0xffff) - 128 * kHalf / 2;
    const int second = static_cast<int>(both >> 16) - 128 * kHalf / 2;
    group.nibble_offsets[half] =
        static_cast<uint16_t>(-8 * first) | static_cast<uint32_t>(-8 * second) << 16;
    group.code_sum += first + second;
  }
}

HWY_FLATTEN inline void StoreInt8(const float* values, float peak, Span span, IntGroup& out) {
  const hn::ScalableTag<int16_t> i16;
  const hn::ScalableTag<int8_t> i8;
  const Scaling scaling = ScalingFor(Element::kInt8, peak, kActivationFloor);
  const auto codes = [&](int k) HWY_ATTR {
    return hn::NearestInt(hn::Mul(hn::LoadU(kF32, values + k), Splat(scaling.multiplier)));
  };
  const auto shorts = [&](int k) HWY_ATTR {
    return hn::OrderedDemote2To(i16, codes(k), codes(k + kLanes));
  };
  HWY_UNROLL(4)
  for (int k = 0; k < kGroupSize; k += 4 * kLanes) {
    hn::StoreU(hn::OrderedDemote2To(i8, shorts(k), shorts(k + 2 * kLanes)), i8, out.codes + k);
  }
  out.scales = RowScales::Of(scaling.scale, span);
  SumCodes(out);
}

// A NaN reaches the scale, and so every output of the row.
inline void QuantizeRow(const float* row, const PackedMatrix& matrix, std::byte* out) {
  const Element element = matrix.shape.scheme.activation;
  const Span span = matrix.shape.scheme.activation_span;
  HWY_ALIGN float values[kGroupSize];
  float row_peak = 0;
  for (int group = 0; matrix.one_scale_per_row() && group < matrix.groups; ++group) {
    ReadInputs(row, matrix.shape, group, values);
    row_peak = HigherPeak(row_peak, PeakOf(values, kGroupSize));
  }
  for (int group = 0; group < matrix.groups; ++group) {
    ReadInputs(row, matrix.shape, group, values);
    if (element == Element::kBf16) {
      StoreUnscaled(values, matrix.format != Format::kF32,
                    reinterpret_cast<FloatGroup*>(out)[group]);
      continue;
    }
    const float peak = matrix.one_scale_per_row() ? row_peak : PeakOf(values, kGroupSize);
    if (element == Element::kE4m3) {
      StoreE4m3(values, peak, span, reinterpret_cast<FloatGroup*>(out)[group]);
    } else {
      StoreInt8(values, peak, span, reinterpret_cast<IntGroup*>(out)[group]);
    }
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
