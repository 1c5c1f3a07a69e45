// Quantizes weights into the layout of cpu/packed_matrix.h.
#if defined(WAYBILL_CPU_SIMD_PACK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_PACK_INL_H_
#undef WAYBILL_CPU_SIMD_PACK_INL_H_
#else
#define WAYBILL_CPU_SIMD_PACK_INL_H_
#endif

#include <cstring>
#include <utility>

#include "cpu/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// Both read `count` values from `start`, and fill the rest of the group with zeros.
inline void ReadValues(const HostValues& values, size_t start, int count, float* group) {
  const hn::Rebind<hwy::float16_t, decltype(kF32)> f16;
  for (int k = 0; k < kGroupSize; k += kLanes) {
    Floats x = hn::Zero(kF32);
    if (values.dtype == DType::kF32) {
      x = LoadAt(static_cast<const float*>(values.data) + start, k, count);
    } else if (k < count) {
      const uint16_t* halves = static_cast<const uint16_t*>(values.data) + start + k;
      const auto bits =
          k + kLanes <= count ? hn::LoadU(kU16, halves) : hn::LoadN(kU16, halves, count - k);
      x = values.dtype == DType::kBf16 ? FromBf16(bits)
                                       : hn::PromoteTo(kF32, hn::BitCast(f16, bits));
    }
    hn::StoreU(x, kF32, group + k);
  }
}

inline void ReadValues(const RandomValues& values, size_t start, int count, float* group) {
  const Floats step = Splat(values.deviation * (1 / 147.8f));
  const Words bytes = SplatBits(0x00ff00ff);
  for (int k = 0; k < kGroupSize; k += kLanes) {
    const Words words = RandomWords(values.key + (start >> 32), hn::Iota(kU32, start + k));
    const Words pairs = hn::Add(hn::And(words, bytes), hn::And(hn::ShiftRight<8>(words), bytes));
    const Words sums = hn::Add(hn::And(pairs, SplatBits(0xffff)), hn::ShiftRight<16>(pairs));
    const Floats centred = hn::Sub(hn::ConvertTo(kF32, hn::BitCast(kI32, sums)), Splat(510));
    const Floats x = hn::Add(Splat(values.mean), hn::Mul(centred, step));
    hn::StoreU(hn::IfThenElseZero(hn::FirstN(kF32, std::max(count - k, 0)), x), kF32, group + k);
  }
  // The key changes where the counter wraps.
  for (size_t k = (size_t{1} << 32) - static_cast<uint32_t>(start); std::cmp_less(k, count); ++k) {
    group[k] = values.At(start + k);
  }
}

// One group as the quantizer sees it. Returns its peak.
inline float ReadWeights(const PackTask& task, int output, int group, float* weights) {
  const MatrixShape& shape = task.matrix.shape;
  const auto read = [&](int source, float* out) HWY_ATTR {
    const size_t start = Product(output, shape.inputs) + Product(source, kGroupSize);
    const int count = std::min(kGroupSize, shape.inputs - source * kGroupSize);
    if (const auto* host = std::get_if<HostValues>(&task.values)) {
      ReadValues(*host, start, count, out);
    } else {
      ReadValues(std::get<RandomValues>(task.values), start, count, out);
    }
  };
  ReadRotated(read, group, shape.scheme.rotation, weights);
  if (shape.scheme.rotation > 0) {
    const Floats inverse = Splat(1.0f / static_cast<float>(shape.scheme.rotation));
    for (int k = 0; k < kGroupSize; k += kLanes) {
      hn::StoreU(hn::Mul(hn::LoadU(kF32, weights + k), inverse), kF32, weights + k);
    }
  }
  return PeakOf(weights, kGroupSize);
}

HWY_INLINE void StoreBytes(Words codes, uint8_t* out) {
  const hn::Rebind<uint8_t, decltype(kU32)> u8;
  hn::StoreU(hn::TruncateTo(u8, codes), u8, out);
}

HWY_INLINE Words WithOffset(Floats codes, Format format) {
  return hn::BitCast(kU32, hn::Add(hn::NearestInt(codes), hn::Set(kI32, CodeOffset(format))));
}

HWY_INLINE Floats Int4Codes(Floats on_grid, float level) {
  return hn::Clamp(hn::Round(hn::Mul(on_grid, Splat(level / int4::kGrid))), Splat(-8), Splat(7));
}

// Requires that `peak` is one of the magnitudes.
inline float FirstWithMagnitude(const float* weights, float peak) {
  for (;; weights += kLanes) {
    const auto found = hn::Eq(hn::Abs(hn::LoadU(kF32, weights)), Splat(peak));
    if (!hn::AllFalse(kF32, found)) return weights[hn::FindKnownFirstTrue(kF32, found)];
  }
}

// Writes a byte for each code and returns the scale. The float sums are of small integers, and
// exact.
inline float QuantizeInt4(const float* weights, float peak, uint8_t* codes) {
  if (peak < kWeightFloor) {
    std::fill_n(codes, kGroupSize, CodeOffset(Format::kInt4));
    return 0;
  }
  const float signed_peak = FirstWithMagnitude(weights, peak);
  const Floats multiplier = Splat(int4::GridMultiplier(signed_peak));
  Floats grid[kGroupSize / kLanes];
  Words grid_squared = hn::Zero(kU32);
  for (int k = 0; k < kGroupSize; k += kLanes) {
    const Floats v = grid[k / kLanes] =
        hn::Round(hn::Mul(hn::LoadU(kF32, weights + k), multiplier));
    grid_squared = hn::Add(grid_squared, hn::BitCast(kU32, hn::NearestInt(hn::Mul(v, v))));
  }
  float best_fit = -1;
  float best_level = 0;
  int best_dot = 0;
  for (const float level : int4::PeakLevels()) {
    Floats dots = hn::Zero(kF32);
    Floats squares = hn::Zero(kF32);
    for (const Floats& v : grid) {
      const Floats q = Int4Codes(v, level);
      dots = hn::MulAdd(v, q, dots);
      squares = hn::MulAdd(q, q, squares);
    }
    const auto dot = static_cast<int>(hn::ReduceSum(kF32, dots));
    const float fit = int4::Fit(dot, static_cast<int>(hn::ReduceSum(kF32, squares)));
    if (fit <= best_fit) continue;
    best_fit = fit;
    best_level = level;
    best_dot = dot;
  }
  for (int k = 0; k < kGroupSize; k += kLanes) {
    StoreBytes(WithOffset(Int4Codes(grid[k / kLanes], best_level), Format::kInt4), codes + k);
  }
  return int4::Scale(hn::ReduceSum(kU32, grid_squared), best_dot, signed_peak);
}

inline float QuantizeToBytes(const float* weights, Element element, float peak, uint8_t* codes) {
  const Scaling scaling = ScalingFor(element, peak, kWeightFloor);
  for (int k = 0; k < kGroupSize; k += kLanes) {
    const Floats x = hn::Mul(hn::LoadU(kF32, weights + k), Splat(scaling.multiplier));
    StoreBytes(element == Element::kE4m3 ? EncodeE4m3(RoundE4m3(x)) : WithOffset(x, Format::kInt8),
               codes + k);
  }
  return scaling.scale;
}

// Spreads one column's consecutive codes over the lines of a group.
inline void StoreColumn(const void* codes, Format format, uint32_t* words) {
  const auto read_word = [codes](size_t i) {
    uint32_t word = 0;
    std::memcpy(&word, static_cast<const std::byte*>(codes) + i * sizeof(word), sizeof(word));
    return word;
  };
  const size_t lines = LinesPerGroup(format);
  for (size_t line = 0; line < lines; ++line) {
    words[line * kStripWidth] = format == Format::kInt4
                                    ? read_word(2 * line) | read_word(2 * line + 1) << 4
                                    : read_word(line);
  }
}

inline void PackGroup(const PackTask& task, int output, int group, const float* weights,
                      float peak) {
  const PackedMatrix& matrix = task.matrix;
  const int column = matrix.Column(task.part, output);
  uint32_t* words = matrix.Words(task.index, column, group);
  if (matrix.format == Format::kF32) {
    StoreColumn(weights, Format::kF32, words);
  } else if (matrix.format == Format::kBf16) {
    uint16_t codes[kGroupSize];
    for (int k = 0; k < kGroupSize; k += kLanes) {
      StoreBf16(RoundBf16(hn::LoadU(kF32, weights + k)), codes + k);
    }
    StoreColumn(codes, Format::kBf16, words);
  } else {
    uint8_t codes[kGroupSize];
    *matrix.Scale(task.index, column, group) =
        matrix.format == Format::kInt4
            ? QuantizeInt4(weights, peak, codes)
            : QuantizeToBytes(weights, matrix.shape.scheme.weight, peak, codes);
    StoreColumn(codes, matrix.format, words);
  }
}

inline float PeakOfSpan(const PackTask& task, Slice outputs, Slice groups) {
  HWY_ALIGN float weights[kGroupSize];
  float peak = 0;
  for (int output = outputs.first; output < outputs.first + outputs.count; ++output) {
    for (int group = groups.first; group < groups.first + groups.count; ++group) {
      peak = HigherPeak(peak, ReadWeights(task, output, group, weights));
    }
  }
  return peak;
}

inline bool PackQuantized(const PackTask& task, const QuantizedValues& values) {
  const PackedMatrix& matrix = task.matrix;
  const bool e4m3 = matrix.format == Format::kE4m3;
  const int offset = e4m3 ? 0 : CodeOffset(matrix.format);
  uint8_t highest = 0;  // Of the codes without their top bits.
  for (int group = 0; group < matrix.groups; ++group) {
    for (int output = task.first; output < task.first + task.count; ++output) {
      const size_t at = Product(output, matrix.groups) + group;
      if (!IsFinite(values.scales[at])) return false;
      uint8_t codes[kGroupSize];
      for (int k = 0; k < kGroupSize; ++k) {
        codes[k] = values.codes[at * kGroupSize + k] + offset;
        highest = std::max<uint8_t>(highest, codes[k] & 0x7f);
      }
      const int column = matrix.Column(task.part, output);
      StoreColumn(codes, matrix.format, matrix.Words(task.index, column, group));
      *matrix.Scale(task.index, column, group) = values.scales[at];
    }
  }
  return !e4m3 || IsFinite(FromE4m3(highest));
}

inline bool Pack(const PackTask& task) {
  if (const auto* quantized = std::get_if<QuantizedValues>(&task.values)) {
    return PackQuantized(task, *quantized);
  }
  const int groups = task.matrix.groups;
  const Span span =
      task.matrix.format == Format::kInt4 ? Span::kGroup : task.matrix.shape.scheme.weight_span;
  float span_peaks[kGroupSize] = {};  // For each output.
  for (int i = 0; span == Span::kRow && i < task.count; ++i) {
    span_peaks[i] = PeakOfSpan(task, {task.first + i, 1}, {0, groups});
  }
  // Outputs are the inner loop, because neighbours share cache lines.
  for (int group = 0; group < groups; ++group) {
    if (span == Span::kBlock) {
      std::fill_n(span_peaks, task.count, PeakOfSpan(task, {task.first, task.count}, {group, 1}));
    }
    for (int i = 0; i < task.count; ++i) {
      HWY_ALIGN float weights[kGroupSize];
      const float peak =
          HigherPeak(span_peaks[i], ReadWeights(task, task.first + i, group, weights));
      if (!IsFinite(peak)) return false;
      PackGroup(task, task.first + i, group, weights, peak);
    }
  }
  return true;
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
