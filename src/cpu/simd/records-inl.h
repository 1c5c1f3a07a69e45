// Between a quantized row as a GEMM reads it and as it travels to another rank. Nothing is rounded.
#if defined(WAYBILL_CPU_SIMD_RECORDS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_RECORDS_INL_H_
#undef WAYBILL_CPU_SIMD_RECORDS_INL_H_
#else
#define WAYBILL_CPU_SIMD_RECORDS_INL_H_
#endif

#include "cpu/simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

constexpr hn::Rebind<uint8_t, decltype(kU32)> kRecordBytes;

inline void EncodeRow(const std::byte* row, const PackedMatrix& matrix, std::byte* record,
                      float* scales) {
  const Element element = matrix.shape.scheme.activation;
  const Span span = matrix.shape.scheme.activation_span;
  for (int group = 0; group < matrix.groups; ++group) {
    const size_t first = Product(group, kGroupSize);
    float& scale = scales[matrix.one_scale_per_row() ? 0 : group];
    if (element == Element::kInt8) {
      const IntGroup& in = reinterpret_cast<const IntGroup*>(row)[group];
      std::copy_n(in.codes, kGroupSize, reinterpret_cast<int8_t*>(record) + first);
      scale = in.scales.value(span);
      continue;
    }
    const FloatGroup& in = reinterpret_cast<const FloatGroup*>(row)[group];
    for (int k = 0; k < kGroupSize; k += kLanes) {
      const Floats x = hn::LoadU(kF32, in.codes + k);
      if (element == Element::kBf16) {
        StoreBf16(x, reinterpret_cast<uint16_t*>(record) + first + k);
      } else {
        hn::StoreU(hn::TruncateTo(kRecordBytes, EncodeE4m3(x)), kRecordBytes,
                   reinterpret_cast<uint8_t*>(record) + first + k);
      }
    }
    if (element == Element::kE4m3) scale = in.scales.value(span);
  }
}

inline void DecodeRow(const std::byte* record, const float* scales, const PackedMatrix& matrix,
                      std::byte* row) {
  const Element element = matrix.shape.scheme.activation;
  const Span span = matrix.shape.scheme.activation_span;
  for (int group = 0; group < matrix.groups; ++group) {
    const size_t first = Product(group, kGroupSize);
    const float scale =
        element == Element::kBf16 ? 1 : scales[matrix.one_scale_per_row() ? 0 : group];
    if (element == Element::kInt8) {
      IntGroup& out = reinterpret_cast<IntGroup*>(row)[group];
      std::copy_n(reinterpret_cast<const int8_t*>(record) + first, kGroupSize, out.codes);
      out.scales = RowScales::Of(scale, span);
      SumCodes(out);
      continue;
    }
    FloatGroup& out = reinterpret_cast<FloatGroup*>(row)[group];
    for (int k = 0; k < kGroupSize; k += kLanes) {
      Floats x;
      if (element == Element::kBf16) {
        x = FromBf16(hn::LoadU(kU16, reinterpret_cast<const uint16_t*>(record) + first + k));
      } else {
        const auto codes =
            hn::LoadU(kRecordBytes, reinterpret_cast<const uint8_t*>(record) + first + k);
        x = DecodeE4m3(hn::ShiftLeft<24>(hn::PromoteTo(kU32, codes)));
      }
      hn::StoreU(x, kF32, out.codes + k);
    }
    out.scales = RowScales::Of(scale, span);
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
