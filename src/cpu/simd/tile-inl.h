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

  // Sixteen registers leave room for two vectors. Fewer rows take more, so that they read several
  // streams at once and have enough sums to hide the latency of adding to one.
  static constexpr int TileVectors(int rows, bool widest = true) {
    if (kRegisters >= 32) return 4;
    const unsigned sums = widest ? 8 : 4;
    return std::clamp(static_cast<int>(std::bit_floor(sums / rows)), 2, kPanelWidth / kLanes);
  }
  // The most rows of a tile that decodes its weights, which takes registers too.
  static constexpr int kDecodingRows = kRegisters >= 32 ? 5 : 4;
};

using ThisMachine = Machine<HWY_REGISTERS, !HWY_ARCH_X86>;
using VnniMachine = Machine<32, true>;

// Calls body(row, vector) for each of a tile's sums, unrolled so that they stay in registers.
template <int kRows, int kVectors, class Body>
HWY_INLINE void ForEachSum(const Body& body) {
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) body(i / kVectors, i % kVectors);
}

// Where a tile's columns lie: in strips of kStripWidth, each of which is lines of words.
struct Columns {
  HWY_INLINE Words Load(size_t line, int vector) const {
    const int column = vector * kLanes;
    return hn::LoadU(kU32, words + column / kStripWidth * strip_stride + line * line_stride +
                               column % kStripWidth);
  }

  const uint32_t* words;
  size_t line_stride;
  size_t strip_stride;
};

// A group of each of a tile's rows.
template <class Group>
struct Groups {
  HWY_INLINE const Group& operator[](int row) const {
    return *reinterpret_cast<const Group*>(starts[row]);
  }

  const std::byte* const* starts;
};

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

  // rows(r) gives a row's factors.
  HWY_INLINE void Add(const auto& rows, size_t k, const Floats* columns) {
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) AddToRow(r, rows(r)[k], columns);
  }

  template <Format kFormat>
  HWY_INLINE void AddLines(const auto& rows, Columns weights, size_t lines, auto& ahead) {
    HWY_UNROLL(1)
    for (size_t line = 0; line < lines; ++line) {
      ahead.Fetch();
      HWY_UNROLL(8)
      for (int i = 0; i < CodesPerWord(kFormat); ++i) {
        Floats columns[kVectors];
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) columns[v] = Decode<kFormat>(weights.Load(line, v), i);
        Add(rows, line * CodesPerWord(kFormat) + i, columns);
      }
    }
  }

  Floats sums[kRows][kVectors];
};

constexpr hn::ScalableTag<int16_t> kI16;
using Shorts = hn::Vec<decltype(kI16)>;

// A *quad* is a word of four bytes, for consecutive inputs. Both of these add a quad of signed
// inputs, times two vectors of quads of unsigned weights, to two sums.
HWY_INLINE void AddQuads(const Words* weights, Words inputs, Ints* sums) {
  HWY_UNROLL(2)
  for (int v = 0; v < 2; ++v) {
#if HWY_TARGET == HWY_AVX3
    // Only VnniMachine comes here. Around the intrinsic, GCC copies and spills sums.
    auto sum = sums[v].raw;
    asm("vpdpbusd %[signed_bytes], %[unsigned_bytes], %[sum]"
        : [sum] "+v"(sum)
        : [unsigned_bytes] "v"(weights[v].raw), [signed_bytes] "v"(inputs.raw));
    sums[v] = Ints{sum};
#else
    sums[v] = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(hn::ScalableTag<uint8_t>(), weights[v]),
                                         hn::BitCast(hn::ScalableTag<int8_t>(), inputs), sums[v]);
#endif
  }
}

#if HWY_ARCH_X86
// Requires weights of four bits, as larger ones would saturate. Given intrinsics, the compiler
// reorders these instructions and spills sums.
HWY_INLINE void AddQuads(const Words* weights, Words inputs, Shorts* sums) {
  Shorts products;
  asm("vpmaddubsw %[inputs], %[w0], %[products]\n"
      "vpmaddubsw %[inputs], %[w1], %[inputs]\n"
      "vpaddw %[products], %[sum0], %[sum0]\n"
      "vpaddw %[inputs], %[sum1], %[sum1]"
      : [sum0] "+v"(sums[0].raw), [sum1] "+v"(sums[1].raw), [inputs] "+&v"(inputs.raw),
        [products] "=&v"(products.raw)
      : [w0] "v"(weights[0].raw), [w1] "v"(weights[1].raw));
}
#endif

// Without a quad dot product, int8 weights take two passes: their low nibbles and their high ones.
template <class Machine>
constexpr int PassesFor(Format format) {
  return format == Format::kInt8 && !Machine::kQuadDot ? 2 : 1;
}

// The exact products of one group.
template <class Machine, Format kFormat, int kRows, int kVectors>
class IntTile {
 public:
  HWY_INLINE IntTile(Groups<IntGroup> rows, Columns weights, auto& ahead) {
    if constexpr (Machine::kQuadDot) {
      ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
        sums[r][v] = hn::Set(kI32, -CodeOffset(kFormat) * rows[r].code_sum);
      });
      AddInputs(rows, weights, /*pass=*/0, 0, kGroupSize, sums, ahead);
    } else {
      HWY_UNROLL(4)
      for (int i = 0; i < 2 * kPasses; ++i) AddHalf(rows, weights, i / 2, i % 2, ahead);
    }
  }

  Ints sums[kRows][kVectors];

 private:
  static constexpr int kPasses = PassesFor<Machine>(kFormat);
  static constexpr int kAtOnce = Machine::kQuadDot ? kVectors : 2;  // Of weights, in registers.

  // The weights of the first or the second quad among a run of eight inputs.
  static HWY_INLINE Words LoadQuads(Columns weights, int vector, int pass, size_t eight, int quad) {
    const size_t line = kFormat == Format::kInt4 ? eight : 2 * eight + quad;
    const Words bytes = weights.Load(line, vector);
    if constexpr (kFormat == Format::kInt8 && kPasses == 1) return bytes;
    const bool high = (kFormat == Format::kInt4 ? quad : pass) == 1;
    return hn::And(high ? hn::ShiftRight<4>(bytes) : bytes, SplatBits(0x0f0f0f0f));
  }

  static HWY_INLINE void AddInputs(Groups<IntGroup> rows, Columns weights, int pass, size_t first,
                                   size_t end, auto& to, auto& ahead) {
    HWY_UNROLL(1)
    for (size_t eight = first / 8; eight < end / 8; ++eight) {
      ahead.Fetch();
      if (kFormat == Format::kInt8 && kPasses == 1) ahead.Fetch();
      ForEachSum<kVectors / kAtOnce, 2>([&](int part, int quad) HWY_ATTR {
        Words columns[kAtOnce];
        HWY_UNROLL(4)
        for (int v = 0; v < kAtOnce; ++v) {
          columns[v] = LoadQuads(weights, part * kAtOnce + v, pass, eight, quad);
        }
        ForEachSum<kRows, kAtOnce / 2>([&](int r, int i) HWY_ATTR {
          uint32_t inputs = 0;
          std::memcpy(&inputs, rows[r].codes + 8 * eight + Product(4, quad), sizeof(inputs));
          AddQuads(&columns[2 * i], SplatBits(inputs), &to[r][part * kAtOnce + 2 * i]);
        });
      });
    }
  }

  // Half a group fits 16-bit sums: each is 32 codes times a nibble less 8, at most 32 * 127 * 8.
  HWY_INLINE void AddHalf(Groups<IntGroup> rows, Columns weights, int pass, int half, auto& ahead) {
    constexpr size_t kHalf = kGroupSize / 2;
    Shorts shorts[kRows][kVectors];
    ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
      shorts[r][v] = hn::BitCast(kI16, SplatBits(rows[r].nibble_offsets[half]));
    });
    AddInputs(rows, weights, pass, half * kHalf, (half + 1) * kHalf, shorts, ahead);
    const Shorts factor = hn::Set(kI16, pass == 0 ? 1 : 16);
    ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
      const Ints part = hn::WidenMulPairwiseAdd(kI32, shorts[r][v], factor);
      if (pass + half > 0) {
        sums[r][v] = hn::Add(sums[r][v], part);
      } else if (kPasses == 2) {  // An int8 weight is 16 * (high - 8) + (low - 8) + 8.
        sums[r][v] = hn::Add(hn::Set(kI32, 8 * rows[r].code_sum), part);
      } else {
        sums[r][v] = part;
      }
    });
  }
};

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
