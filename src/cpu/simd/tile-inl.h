// The two inner loops of every product: a few rows by a few vectors of columns, held in registers.
// Each lane is one chain in rising k, so a tile's size never shows in a result.
#if defined(WAYBILL_CPU_SIMD_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_TILE_INL_H_
#undef WAYBILL_CPU_SIMD_TILE_INL_H_
#else
#define WAYBILL_CPU_SIMD_TILE_INL_H_
#endif

#include <cstring>

#include "cpu/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// The largest tiles that leave registers for the weights and their decoding.
constexpr int kTileRows = HWY_REGISTERS >= 32 ? 6 : 4;
constexpr int TileVectors(int rows) { return HWY_REGISTERS >= 32 || rows <= 2 ? 4 : 2; }

template <int kRows>
struct FloatTile {
  static constexpr int kVectors = TileVectors(kRows);
  static constexpr int kColumns = kVectors * kLanes;

  HWY_INLINE FloatTile() {
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(kF32);
  }

  HWY_INLINE void Add(const float* const* rows, int k, const Floats* columns) {
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      const Floats x = Splat(rows[r][k]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(x, columns[v], sums[r][v]);
    }
  }

  template <Format kFormat>
  HWY_INLINE void AddLines(const float* const* rows, const uint32_t* words, int lines) {
    HWY_UNROLL(1)
    for (int line = 0; line < lines; ++line, words += kPanelWidth) {
      HWY_UNROLL(8)
      for (int i = 0; i < CodesPerWord(kFormat); ++i) {
        Floats columns[kVectors];
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = Decode<kFormat>(hn::LoadU(kU32, words + Product(v, kLanes)), i);
        }
        Add(rows, line * CodesPerWord(kFormat) + i, columns);
      }
    }
  }

  Floats sums[kRows][kVectors];
};

// Adds to each lane the products of its four unsigned bytes with the four signed ones of `quad`.
template <Format kFormat>
HWY_INLINE Ints AddQuads(Words weights, Ints quad, Ints sums) {
  const auto a = hn::BitCast(hn::ScalableTag<uint8_t>(), weights);
  const auto b = hn::BitCast(hn::ScalableTag<int8_t>(), quad);
  if constexpr (HWY_TARGET == HWY_AVX2 && kFormat == Format::kInt4) {
    const hn::ScalableTag<int16_t> i16;  // Products with nibbles are too small to saturate.
    const auto pairs = hn::SatWidenMulPairwiseAdd(i16, a, b);
    return hn::Add(sums, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(i16, 1)));
  } else {
    return hn::SumOfMulQuadAccumulate(kI32, a, b, sums);
  }
}

// The exact products of one group.
template <Format kFormat, int kRows>
struct IntTile {
  static constexpr int kVectors = TileVectors(kRows);
  static constexpr int kColumns = kVectors * kLanes;

  HWY_INLINE IntTile(const IntGroup* const* rows, const uint32_t* words) {
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors;
      sums[r][i % kVectors] = hn::Set(kI32, -CodeOffset(kFormat) * rows[r]->code_sum);
    }
    HWY_UNROLL(1)
    for (int k = 0; k < kGroupSize; k += CodesPerWord(kFormat), words += kPanelWidth) {
      HWY_UNROLL(2)
      for (int i = 0; i < CodesPerWord(kFormat); i += 4) AddQuad(rows, k + i, words, i);
    }
  }

  // Takes inputs `k` to k + 3, whose weights are the codes from `i` on in each word.
  HWY_INLINE void AddQuad(const IntGroup* const* rows, int k, const uint32_t* words, int i) {
    Words columns[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = hn::LoadU(kU32, words + Product(v, kLanes));
      if constexpr (kFormat == Format::kInt4) {
        columns[v] =
            hn::And(hn::ShiftRightSame(columns[v], CodeShift(kFormat, i)), SplatBits(0x0f0f0f0f));
      }
    }
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) {
      int32_t quad = 0;
      std::memcpy(&quad, rows[r]->codes + k, sizeof(quad));
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = AddQuads<kFormat>(columns[v], hn::Set(kI32, quad), sums[r][v]);
      }
    }
  }

  Ints sums[kRows][kVectors];
};

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
