// A block of rows times one panel, for every scheme. Each output equals reference::Dot().
//
// A few rows are bound by memory, and decode the weights in registers as they stream by. More rows
// are bound by arithmetic, so each strip of a group's columns is decoded once, into the first-level
// cache, for all their tiles.
#if defined(WAYBILL_CPU_SIMD_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_GEMM_INL_H_
#undef WAYBILL_CPU_SIMD_GEMM_INL_H_
#else
#define WAYBILL_CPU_SIMD_GEMM_INL_H_
#endif

#include <functional>

#include "cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

constexpr int kFewRows = 4;
// How far the requests for weights run ahead of their use.
constexpr size_t kLeadBytes = 4096;

using PanelSums = float[kPanelWidth];

// A block's rows, and their sums for one panel.
struct PanelTask {
  explicit PanelTask(const PackedMatrix& of) : matrix(of) {}  // Zeroing it all would be slow.

  const PackedMatrix& matrix;
  const uint32_t* words;  // Of the first group.
  int columns;            // Those after them are padding.
  int count;
  const std::byte* rows[kBlockRows];
  HWY_ALIGN PanelSums sums[kBlockRows];
};

// Some columns of one group.
struct Strip {
  const uint32_t* words;
  const float* scales;
  int group;
  int column;
};

// Floats as they lie in lines that are kStride words apart.
template <Format kFormat, int kStride>
struct FloatWeights {
  using Group = FloatGroup;

  template <int kRows, int kVectors>
  static HWY_INLINE void Multiply(const Group* const* rows, const uint32_t* words, auto& ahead,
                                  const auto& take) {
    const float* codes[kRows];
    HWY_UNROLL(6)
    for (int r = 0; r < kRows; ++r) codes[r] = rows[r]->codes;
    FloatTile<kRows, kVectors> tile;
    tile.template AddLines<kFormat>(codes, words, kStride, LinesPerGroup(kFormat), ahead);
    ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR { take(r, v, tile.sums[r][v]); });
  }
};

template <class Machine, class Quads>
struct IntWeights {
  using Group = IntGroup;

  template <int kRows, int kVectors>
  static HWY_INLINE void Multiply(const Group* const* rows, const uint32_t* words, auto& ahead,
                                  const auto& take) {
    const IntTile<Machine, Quads, kRows, kVectors> tile(rows, words, ahead);
    ForEachSum<kRows, kVectors>([&](int r, int v)
                                    HWY_ATTR { take(r, v, hn::ConvertTo(kF32, tile.sums[r][v])); });
  }
};

template <class Weights, int kRows, int kVectors>
HWY_INLINE void AddTile(PanelTask& task, const Strip& strip, int first_row, auto& ahead) {
  using Group = Weights::Group;
  const Group* rows[kRows];
  HWY_UNROLL(6)
  for (int r = 0; r < kRows; ++r) {
    rows[r] = reinterpret_cast<const Group*>(task.rows[first_row + r]) + strip.group;
  }
  const float* scales = strip.scales;
  float* sums = &task.sums[first_row][strip.column];
  Weights::template Multiply<kRows, kVectors>(
      rows, strip.words, ahead, [&](int r, int v, Floats dot) HWY_ATTR {
        const Floats scale =
            hn::Mul(hn::LoadU(kF32, scales + Product(v, kLanes)), Splat(rows[r]->scales.group));
        float* sum = sums + Product(r, kPanelWidth) + Product(v, kLanes);
        hn::Store(hn::MulAdd(dot, scale, hn::Load(kF32, sum)), kF32, sum);
      });
}

template <Format kFormat>
HWY_INLINE Strip StripOf(const PanelTask& task, int group, int column) {
  static constexpr auto kOnes = [] {
    std::array<float, kPanelWidth> ones;
    ones.fill(1);
    return ones;
  }();
  const uint32_t* words = task.words + group * (GroupBytes(kFormat) / sizeof(uint32_t)) + column;
  const uint32_t* scales = words + Product(LinesPerGroup(kFormat), kPanelWidth);
  return {words, HasScales(kFormat) ? reinterpret_cast<const float*>(scales) : kOnes.data(), group,
          column};
}

template <class Machine, Format kFormat, class Weights, int kRows = kFewRows>
HWY_FLATTEN void MultiplyFewRows(PanelTask& task) {
  if constexpr (kRows > 1) {
    if (task.count < kRows) return MultiplyFewRows<Machine, kFormat, Weights, kRows - 1>(task);
  }
  constexpr int kVectors = Machine::TileVectors(kRows);
  ReadAhead ahead(task.words, kLeadBytes);
  for (int group = 0; group < task.matrix.groups; ++group) {
    HWY_UNROLL(1)
    for (int column = 0; column < task.columns; column += kVectors * kLanes) {
      AddTile<Weights, kRows, kVectors>(task, StripOf<kFormat>(task, group, column), 0, ahead);
    }
    if (HasScales(kFormat)) ahead.Fetch(kPanelWidth * sizeof(float));
  }
}

template <class Weights, int kVectors, int kRows = kTileRows>
HWY_NOINLINE HWY_FLATTEN void AddRows(PanelTask& task, const Strip& strip, int first_row) {
  if constexpr (kRows > 1) {
    if (task.count - first_row < kRows) {
      return AddRows<Weights, kVectors, kRows - 1>(task, strip, first_row);
    }
  }
  NoReadAhead cached;
  AddTile<Weights, kRows, kVectors>(task, strip, first_row, cached);
}

// `decode` turns a strip's packed words into those that `Weights` reads.
template <class Machine, Format kFormat, class Weights>
HWY_INLINE void MultiplyManyRows(PanelTask& task, const auto& decode) {
  constexpr int kVectors = Machine::TileVectors(kTileRows);
  constexpr int kColumns = kVectors * kLanes;
  const int tiles = CeilDiv(task.count, kTileRows) * CeilDiv(task.columns, kColumns);
  const size_t share = RoundUp(CeilDiv(GroupBytes(kFormat), tiles), kCacheLineBytes);
  for (int group = 0; group < task.matrix.groups; ++group) {
    ReadAhead ahead(task.words, (group + 1) * GroupBytes(kFormat));
    for (int column = 0; column < task.columns; column += kColumns) {
      Strip strip = StripOf<kFormat>(task, group, column);
      strip.words = decode(strip.words);
      for (int row = 0; row < task.count; row += kTileRows) {
        ahead.Fetch(share);
        AddRows<Weights, kVectors>(task, strip, row);
      }
    }
  }
}

template <class Machine, Format kFormat>
void MultiplyFloats(PanelTask& task) {
  if (task.count <= kFewRows) {
    return MultiplyFewRows<Machine, kFormat, FloatWeights<kFormat, kPanelWidth>>(task);
  }
  constexpr int kVectors = Machine::TileVectors(kTileRows);
  constexpr int kColumns = kVectors * kLanes;
  constexpr int kCodes = CodesPerWord(kFormat);
  alignas(kCacheLineBytes) uint32_t decoded[kGroupSize][kColumns];
  MultiplyManyRows<Machine, kFormat, FloatWeights<Format::kF32, kColumns>>(
      task, [&](const uint32_t* words) HWY_ATTR {
        for (int k = 0; k < kGroupSize; k += kCodes, words += kPanelWidth) {
          HWY_UNROLL(4)
          for (int column = 0; column < kColumns; column += kLanes) {
            const Words line = hn::LoadU(kU32, words + column);
            HWY_UNROLL(8)
            for (int i = 0; i < kCodes; ++i) {
              hn::Store(BitsOf(Decode<kFormat>(line, i)), kU32, &decoded[k + i][column]);
            }
          }
        }
        return &decoded[0][0];
      });
}

template <class Machine, Format kFormat>
void MultiplyInts(PanelTask& task) {
  using Packed = PackedQuads<Machine, kFormat>;
  using AsPacked = IntWeights<Machine, Packed>;
  if (task.count <= kFewRows) return MultiplyFewRows<Machine, kFormat, AsPacked>(task);
  if constexpr (Packed::kNibbles) {
    using Unpacked = UnpackedQuads<Packed, Machine::TileVectors(kTileRows) * kLanes>;
    alignas(kCacheLineBytes) uint32_t unpacked[Unpacked::kWords];
    const auto unpack = [&](const uint32_t* words) HWY_ATTR {
      Unpacked::Unpack(words, unpacked);
      return &unpacked[0];
    };
    MultiplyManyRows<Machine, kFormat, IntWeights<Machine, Unpacked>>(task, unpack);
  } else {
    MultiplyManyRows<Machine, kFormat, AsPacked>(task, std::identity());
  }
}

// Calls finish(row, y, out) for each vector of a panel's results, and stores what it returns.
// y(part) gives the sums with their bias, and out() what the place holds now.
HWY_INLINE void ForEachResult(const Gemm& gemm, const RowBlock& block, int first, int count,
                              const PanelTask& task, const auto& finish) {
  const int width = gemm.matrix.result_width();
  const float* bias = gemm.bias == nullptr ? nullptr : gemm.bias + first;
  for (int r = 0; r < block.count; ++r) {
    const Floats row_scale = Splat(reinterpret_cast<const RowScales*>(task.rows[r])->row);
    float* out = gemm.out + Product(block.first + r, width) + first;
    for (int i = 0; i < count; i += kLanes) {
      const auto linear = [&](int part) HWY_ATTR {
        const Floats y = hn::Mul(hn::Load(kF32, &task.sums[r][part * kGatedWidth + i]), row_scale);
        return bias == nullptr ? y : hn::Add(y, LoadAt(bias + Product(part, width), i, count));
      };
      const auto present = [&]() HWY_ATTR { return LoadAt(out, i, count); };
      StoreAt(finish(block.first + r, linear, present), out, i, count);
    }
  }
}

HWY_FLATTEN inline void FinishPanel(const Gemm& gemm, const RowBlock& block, int first, int count,
                                    const PanelTask& task) {
  const auto for_each = [&](const auto& finish)
                            HWY_ATTR { ForEachResult(gemm, block, first, count, task, finish); };
  const Floats constant = Splat(gemm.constant);
  const float* weights = gemm.weights;
  if (gemm.matrix.gated()) {
    for_each([](int /*row*/, const auto& y, const auto& /*out*/) HWY_ATTR {
      const Floats gate = RoundBf16(y(0));
      return RoundBf16(hn::Mul(hn::Mul(gate, Sigmoid(gate)), RoundBf16(y(1))));
    });
  } else if (gemm.finish == Finish::kRound) {
    for_each([&](int row, const auto& y, const auto& /*out*/) HWY_ATTR {
      return RoundBf16(weights == nullptr ? y(0) : hn::Mul(y(0), Splat(weights[row])));
    });
  } else if (gemm.finish == Finish::kDivide) {
    for_each([&](int /*row*/, const auto& y, const auto& /*out*/)
                 HWY_ATTR { return hn::Div(y(0), constant); });
  } else {
    for_each([&](int /*row*/, const auto& y, const auto& out)
                 HWY_ATTR { return hn::MulAdd(constant, RoundBf16(y(0)), out()); });
  }
}

template <class Machine>
void MultiplyPanel(PanelTask& task) {
  const bool integers = task.matrix.integer_rows();
  switch (task.matrix.format) {
    case Format::kF32:
      return MultiplyFloats<Machine, Format::kF32>(task);
    case Format::kBf16:
      return MultiplyFloats<Machine, Format::kBf16>(task);
    case Format::kE4m3:
      return MultiplyFloats<Machine, Format::kE4m3>(task);
    case Format::kInt8:
      return integers ? MultiplyInts<Machine, Format::kInt8>(task)
                      : MultiplyFloats<Machine, Format::kInt8>(task);
    case Format::kInt4:
      return integers ? MultiplyInts<Machine, Format::kInt4>(task)
                      : MultiplyFloats<Machine, Format::kInt4>(task);
  }
}

template <class Machine>
void Multiply(const Gemm& gemm, const RowBlock& block, int panel) {
  const PackedMatrix& matrix = gemm.matrix;
  const int width = matrix.result_width();
  const int per_panel = matrix.gated() ? kGatedWidth : kPanelWidth;
  const int first = panel * per_panel;
  const int count = std::min(per_panel, width - first);
  PanelTask task(matrix);
  task.words = matrix.Words(block.index, panel * kPanelWidth, 0);
  task.columns = matrix.gated() ? kGatedWidth + count : count;
  task.count = block.count;
  for (int r = 0; r < block.count; ++r) {
    const int source = gemm.sources == nullptr ? block.first + r : gemm.sources[block.first + r];
    task.rows[r] = gemm.inputs + source * matrix.row_bytes();
    HWY_UNROLL(8)
    for (int i = 0; i < kPanelWidth; i += kLanes) hn::Store(hn::Zero(kF32), kF32, &task.sums[r][i]);
  }
  MultiplyPanel<Machine>(task);
  FinishPanel(gemm, block, first, count, task);
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
