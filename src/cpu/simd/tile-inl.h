// The inner loops of every product: a few rows by a few vectors of columns, held in registers.
// A lane's float sum is one chain in rising k and its integer sum is exact, so neither a tile's
// size nor the choice of instructions ever shows in a result.
#if defined(WAYBILL_CPU_SIMD_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_TILE_INL_H_
#undef WAYBILL_CPU_SIMD_TILE_INL_H_
#else
#define WAYBILL_CPU_SIMD_TILE_INL_H_
#endif

#include <cstring>

#include "cpu/simd/codes-inl.h"
#include "cpu/simd/read_ahead.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

constexpr int kTileRows = 6;

// All that the loops know of a processor. It is a parameter so that tests can run one processor's
// loops on another.
template <int kRegisters, bool kHasQuadDot>
struct Machine {
  // Whether one instruction adds four products of bytes to a word, as VNNI's does.
  static constexpr bool kQuadDot = kHasQuadDot;

  // The widest tile that leaves registers for the weights and their decoding.
  static constexpr int TileVectors(int rows) {
    if (kRegisters >= 32 || rows == 2) return 4;
    return rows == 1 ? std::min(8, kPanelWidth / kLanes) : 2;
  }
};

using ThisMachine = Machine<HWY_REGISTERS, HWY_TARGET != HWY_AVX2>;

// Calls body(row, vector) for each of a tile's sums, unrolled so that they stay in registers.
template <int kRows, int kVectors, class Body>
HWY_INLINE void ForEachSum(const Body& body) {
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) body(i / kVectors, i % kVectors);
}

template <int kRows, int kVectors>
struct FloatTile {
  static constexpr int kColumns = kVectors * kLanes;

  HWY_INLINE FloatTile() {
    ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR { sums[r][v] = hn::Zero(kF32); });
  }

  HWY_INLINE void AddToRow(int row, float factor, const Floats* columns) {
    const Floats x = Splat(factor);
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::MulAdd(x, columns[v], sums[row][v]);
  }

  HWY_INLINE void Add(const float* const* rows, size_t k, const Floats* columns) {
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) AddToRow(r, rows[r][k], columns);
  }

  // The lines are `stride` words apart.
  template <Format kFormat>
  HWY_INLINE void AddLines(const float* const* rows, const uint32_t* words, size_t stride,
                           size_t lines, auto& ahead) {
    HWY_UNROLL(1)
    for (size_t k = 0; k < lines * CodesPerWord(kFormat); k += CodesPerWord(kFormat)) {
      ahead.Fetch(kColumns * sizeof(uint32_t));
      HWY_UNROLL(8)
      for (int i = 0; i < CodesPerWord(kFormat); ++i) {
        Floats columns[kVectors];
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = Decode<kFormat>(hn::LoadU(kU32, words + Product(v, kLanes)), i);
        }
        Add(rows, k + i, columns);
      }
      words += stride;
    }
  }

  Floats sums[kRows][kVectors];
};

// Integer weights reach the multiplier as *quads*: words of four unsigned bytes, for consecutive
// inputs. Without a quad dot product, bytes of more than four bits would saturate a 16-bit sum, so
// an int8 weight is then two *planes*: its low and its high nibble.
constexpr int kQuadsPerGroup = kGroupSize / 4;

template <class Machine, Format kFormat>
struct PackedQuads {
  static constexpr int kOffset = CodeOffset(kFormat);
  static constexpr int kPlanes = kFormat == Format::kInt8 && !Machine::kQuadDot ? 2 : 1;
  static constexpr bool kNibbles = kFormat == Format::kInt4 || kPlanes == 2;

  // Quad 2 * pair + second, of the columns from `words` on.
  static HWY_INLINE Words Load(const uint32_t* words, int plane, size_t pair, int second) {
    const size_t line = kFormat == Format::kInt4 ? pair : 2 * pair + second;
    const Words bytes = hn::LoadU(kU32, words + line * kPanelWidth);
    if constexpr (!kNibbles) return bytes;
    const bool high = (kFormat == Format::kInt4 ? second : plane) == 1;
    return hn::And(high ? hn::ShiftRight<4>(bytes) : bytes, SplatBits(0x0f0f0f0f));
  }
};

// The same quads after Unpack(), for weights that several tiles use.
template <class Packed, int kColumns>
struct UnpackedQuads {
  static constexpr int kOffset = Packed::kOffset;
  static constexpr int kPlanes = Packed::kPlanes;
  static constexpr int kWords = kPlanes * kQuadsPerGroup * kColumns;

  static constexpr size_t At(int plane, size_t pair, int second) {
    return (Product(plane, kQuadsPerGroup) + 2 * pair + second) * kColumns;
  }

  static HWY_INLINE void Unpack(const uint32_t* HWY_RESTRICT words, uint32_t* HWY_RESTRICT out) {
    for (size_t pair = 0; pair < kQuadsPerGroup / 2; ++pair) {
      ForEachSum<2 * kPlanes, kColumns / kLanes>([&](int i, int v) HWY_ATTR {
        hn::Store(Packed::Load(words + Product(v, kLanes), i / 2, pair, i % 2), kU32,
                  out + At(i / 2, pair, i % 2) + Product(v, kLanes));
      });
    }
  }

  static HWY_INLINE Words Load(const uint32_t* words, int plane, size_t pair, int second) {
    return hn::Load(kU32, words + At(plane, pair, second));
  }
};

constexpr hn::ScalableTag<int16_t> kI16;
using Shorts = hn::Vec<decltype(kI16)>;

// Both add one row's four inputs, times two vectors of weights, to two sums.
HWY_INLINE void AddQuads(const Words* weights, Words inputs, Ints* to) {
  HWY_UNROLL(2)
  for (int v = 0; v < 2; ++v) {
    to[v] = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(hn::ScalableTag<uint8_t>(), weights[v]),
                                       hn::BitCast(hn::ScalableTag<int8_t>(), inputs), to[v]);
  }
}

#if HWY_TARGET == HWY_AVX2
// Twelve sums leave no register to spare, and given intrinsics the compiler spills some.
HWY_INLINE void AddQuads(const Words* weights, Words inputs, Shorts* to) {
  Shorts products;
  asm("vpmaddubsw %[inputs], %[w0], %[products]\n"
      "vpmaddubsw %[inputs], %[w1], %[inputs]\n"
      "vpaddw %[products], %[sum0], %[sum0]\n"
      "vpaddw %[inputs], %[sum1], %[sum1]"
      : [sum0] "+x"(to[0].raw), [sum1] "+x"(to[1].raw), [inputs] "+&x"(inputs.raw),
        [products] "=&x"(products.raw)
      : [w0] "x"(weights[0].raw), [w1] "x"(weights[1].raw));
}
#endif

// The exact products of one group.
template <class Machine, class Quads, int kRows, int kVectors>
class IntTile {
 public:
  HWY_INLINE IntTile(const IntGroup* const* rows, const uint32_t* words, auto& ahead) {
    if constexpr (Machine::kQuadDot) {
      ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
        sums[r][v] = hn::Set(kI32, -Quads::kOffset * rows[r]->code_sum);
      });
      AddPairs(rows, words, 0, 0, kQuadsPerGroup / 2, sums, ahead);
    } else {
      // An int8 weight is 16 * (high - 8) + (low - 8) + 8.
      ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
        sums[r][v] = hn::Set(kI32, Quads::kPlanes == 2 ? 8 * rows[r]->code_sum : 0);
      });
      HWY_UNROLL(4)
      for (int i = 0; i < 2 * Quads::kPlanes; ++i) AddHalf(rows, words, i / 2, i % 2, ahead);
    }
  }

  Ints sums[kRows][kVectors];

 private:
  static HWY_INLINE void AddPairs(const IntGroup* const* rows, const uint32_t* words, int plane,
                                  size_t first_pair, size_t end_pair, auto& to, auto& ahead) {
    constexpr int kLinesPerPair = Quads::kOffset == 8 || Quads::kPlanes == 2 ? 1 : 2;
    HWY_UNROLL(1)
    for (size_t pair = first_pair; pair < end_pair; ++pair) {
      ahead.Fetch(Product(kLinesPerPair, kVectors, kLanes, sizeof(uint32_t)));
      HWY_UNROLL(2)
      for (int second = 0; second < 2; ++second) {
        Words columns[kVectors];
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = Quads::Load(words + Product(v, kLanes), plane, pair, second);
        }
        ForEachSum<kRows, kVectors / 2>([&](int r, int i) HWY_ATTR {
          uint32_t inputs = 0;
          std::memcpy(&inputs, rows[r]->codes + 4 * (2 * pair + second), sizeof(inputs));
          AddQuads(&columns[2 * i], SplatBits(inputs), &to[r][2 * i]);
        });
      }
    }
  }

  // A 16-bit lane takes 32 products of a code with a nibble less 8, which is at most 32 * 127 * 8.
  // It may wrap on the way, but ends in range.
  HWY_INLINE void AddHalf(const IntGroup* const* rows, const uint32_t* words, int plane, int half,
                          auto& ahead) {
    constexpr size_t kPairs = kQuadsPerGroup / 4;
    Shorts shorts[kRows][kVectors];
    ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
      shorts[r][v] = hn::BitCast(kI16, SplatBits(rows[r]->nibble_offsets[half]));
    });
    AddPairs(rows, words, plane, half * kPairs, (half + 1) * kPairs, shorts, ahead);
    const Shorts weight = hn::Set(kI16, plane == 0 ? 1 : 16);
    ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
      sums[r][v] = hn::Add(sums[r][v], hn::WidenMulPairwiseAdd(kI32, shorts[r][v], weight));
    });
  }
};

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
