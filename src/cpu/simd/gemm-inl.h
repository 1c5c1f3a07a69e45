// A block of rows times one panel, for every scheme. Each output equals reference::Dot().
//
// Tiles decode the weights in registers as they stream by. Where that is costly and there are many
// rows, each strip of a group's columns is decoded once instead, into the first-level cache.
#if defined(WAYBILL_CPU_SIMD_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_GEMM_INL_H_
#undef WAYBILL_CPU_SIMD_GEMM_INL_H_
#else
#define WAYBILL_CPU_SIMD_GEMM_INL_H_
#endif

#include "cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// The least distance by which requests for weights run ahead of their use.
constexpr size_t kLeadBytes = 4096;

using PanelSums = float[kPanelWidth];

// A block's rows, and their sums for one panel.
struct PanelTask {
  template <class Group>
  HWY_INLINE void NextGroup() {
    for (int r = 0; r < count; ++r) rows[r] += sizeof(Group);
  }

  const uint32_t* words;  // Of the first group.
  int groups;
  int columns;  // Those after them are padding.
  int count;
  const std::byte* rows[kBlockRows];  // Each one's current group.
  HWY_ALIGN PanelSums sums[kBlockRows];
};

// Some columns of one group.
struct Strip {
  const uint32_t* words;
  const float* scales;  // Null for a format that has none.
  int column;
};

template <Format kFormat>
HWY_INLINE Strip StripOf(const PanelTask& task, int group, int column) {
  const uint32_t* words = task.words + group * (GroupBytes(kFormat) / sizeof(uint32_t)) + column;
  const uint32_t* scales = words + Product(LinesPerGroup(kFormat), kPanelWidth);
  return {words, HasScales(kFormat) ? reinterpret_cast<const float*>(scales) : nullptr, column};
}

// Adds a tile's products, which are floats or integers, to the sums of the groups before.
template <bool kScaled, class Group, class Dots, int kRows, int kVectors>
HWY_INLINE void AddScaled(const Dots (&dots)[kRows][kVectors], Groups<Group> rows,
                          const float* scales, float* sums) {
  ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
    Floats dot;
    if constexpr (std::is_same_v<Dots, Ints>) {
      dot = hn::ConvertTo(kF32, dots[r][v]);
    } else {
      dot = dots[r][v];
    }
    const Floats scale =
        kScaled ? hn::Mul(hn::LoadU(kF32, scales + Product(v, kLanes)), Splat(rows[r].scales.group))
                : Splat(1);
    float* sum = sums + Product(r, kPanelWidth) + Product(v, kLanes);
    hn::Store(hn::MulAdd(dot, scale, hn::Load(kF32, sum)), kF32, sum);
  });
}

// One tile's rows, from `first` on, times one group of packed weights.
template <class Machine, Format kFormat, class Group, int kRows = Machine::kDecodingRows>
HWY_NOINLINE HWY_FLATTEN ReadAhead AddPacked(PanelTask& task, int group, int first,
                                             ReadAhead ahead) {
  if constexpr (kRows > 1) {
    if (task.count - first < kRows) {
      return AddPacked<Machine, kFormat, Group, kRows - 1>(task, group, first, ahead);
    }
  }
  constexpr int kVectors = Machine::TileVectors(kRows, kFormat);
  const Groups<Group> rows = {task.rows + first};
  HWY_UNROLL(1)
  for (int column = 0; column < task.columns; column += kVectors * kLanes) {
    const Strip strip = StripOf<kFormat>(task, group, column);
    float* sums = &task.sums[first][column];
    if constexpr (std::is_same_v<Group, IntGroup>) {
      const IntTile<Machine, kFormat, kRows, kVectors> tile(rows, strip.words, ahead);
      AddScaled<true>(tile.sums, rows, strip.scales, sums);
    } else {
      FloatTile<kRows, kVectors> tile;
      tile.template AddLines<kFormat>([&](int r) { return rows[r].codes; }, strip.words,
                                      kPanelWidth, LinesPerGroup(kFormat), ahead);
      AddScaled<HasScales(kFormat)>(tile.sums, rows, strip.scales, sums);
    }
  }
  if (HasScales(kFormat)) ahead.Fetch(kPanelWidth * sizeof(float));
  return ahead;
}

template <class Machine, Format kFormat, class Group>
void MultiplyPacked(PanelTask& task) {
  const int tiles = CeilDiv(task.count, Machine::kDecodingRows);
  // The first of several tiles must find all of its group there.
  const size_t lead = tiles == 1 ? kLeadBytes : std::max(kLeadBytes, GroupBytes(kFormat));
  for (int group = 0; group < task.groups; ++group) {
    ReadAhead ahead(task.words, group * GroupBytes(kFormat) + lead, tiles);
    for (int row = 0; row < task.count; row += Machine::kDecodingRows) {
      ahead = AddPacked<Machine, kFormat, Group>(task, group, row, ahead);
    }
    task.NextGroup<Group>();
  }
}

// One tile's rows times a strip whose words are floats, [input][column].
template <int kVectors, int kRows = kTileRows>
HWY_NOINLINE HWY_FLATTEN void AddDecoded(PanelTask& task, const Strip& strip, int first) {
  if constexpr (kRows > 1) {
    if (task.count - first < kRows) return AddDecoded<kVectors, kRows - 1>(task, strip, first);
  }
  const Groups<FloatGroup> rows = {task.rows + first};
  FloatTile<kRows, kVectors> tile;
  NoReadAhead cached;
  tile.template AddLines<Format::kF32>([&](int r) { return rows[r].codes; }, strip.words,
                                       tile.kColumns, kGroupSize, cached);
  AddScaled<true>(tile.sums, rows, strip.scales, &task.sums[first][strip.column]);
}

template <Format kFormat, int kColumns>
HWY_INLINE void DecodeStrip(const uint32_t* words, uint32_t (&out)[kGroupSize][kColumns]) {
  for (int k = 0; k < kGroupSize; k += CodesPerWord(kFormat), words += kPanelWidth) {
    HWY_UNROLL(4)
    for (int column = 0; column < kColumns; column += kLanes) {
      const Words line = hn::LoadU(kU32, words + column);
      HWY_UNROLL(8)
      for (int i = 0; i < CodesPerWord(kFormat); ++i) {
        hn::Store(BitsOf(Decode<kFormat>(line, i)), kU32, &out[k + i][column]);
      }
    }
  }
}

// For quantized weights and rows of floats.
template <class Machine, Format kFormat>
void MultiplyAsFloats(PanelTask& task) {
  // Up to here, decoding again for each tile costs less than storing.
  constexpr int kFewRows = (kFormat == Format::kE4m3 ? 1 : 2) * Machine::kDecodingRows;
  if (task.count <= kFewRows) return MultiplyPacked<Machine, kFormat, FloatGroup>(task);

  constexpr int kVectors = Machine::TileVectors(kTileRows, kFormat);
  constexpr int kColumns = kVectors * kLanes;
  const int tiles = CeilDiv(task.count, kTileRows) * CeilDiv(task.columns, kColumns);
  const size_t share = RoundUp(CeilDiv(GroupBytes(kFormat), tiles), kCacheLineBytes);
  alignas(kCacheLineBytes) uint32_t decoded[kGroupSize][kColumns];
  for (int group = 0; group < task.groups; ++group) {
    ReadAhead ahead(task.words, (group + 1) * GroupBytes(kFormat));
    for (int column = 0; column < task.columns; column += kColumns) {
      const Strip packed = StripOf<kFormat>(task, group, column);
      DecodeStrip<kFormat>(packed.words, decoded);
      for (int row = 0; row < task.count; row += kTileRows) {
        ahead.Fetch(share);
        AddDecoded<kVectors>(task, {decoded[0], packed.scales, column}, row);
      }
    }
    task.NextGroup<FloatGroup>();
  }
}

// Calls finish(row, y, out) for each vector of a panel's results, and stores what it returns.
// y(part) gives the sums with their bias, and out() what the place holds now.
HWY_INLINE void ForEachResult(const Gemm& gemm, const RowBlock& block, int first, int count,
                              const PanelTask& task, const auto& finish) {
  const int width = gemm.matrix.result_width();
  const size_t row_bytes = gemm.matrix.row_bytes();
  const float* bias = gemm.bias == nullptr ? nullptr : gemm.bias + first;
  for (int r = 0; r < block.count; ++r) {
    const Floats row_scale =
        Splat(reinterpret_cast<const RowScales*>(task.rows[r] - row_bytes)->row);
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
void MultiplyPanel(const PackedMatrix& matrix, PanelTask& task) {
  if (matrix.integer_rows()) {
    return matrix.format == Format::kInt4 ? MultiplyPacked<Machine, Format::kInt4, IntGroup>(task)
                                          : MultiplyPacked<Machine, Format::kInt8, IntGroup>(task);
  }
  switch (matrix.format) {
    case Format::kF32:
      return MultiplyPacked<Machine, Format::kF32, FloatGroup>(task);
    case Format::kBf16:
      return MultiplyPacked<Machine, Format::kBf16, FloatGroup>(task);
    case Format::kE4m3:
      return MultiplyAsFloats<Machine, Format::kE4m3>(task);
    case Format::kInt8:
      return MultiplyAsFloats<Machine, Format::kInt8>(task);
    case Format::kInt4:
      return MultiplyAsFloats<Machine, Format::kInt4>(task);
  }
}

template <class Machine>
void Multiply(const Gemm& gemm, const RowBlock& block, int panel) {
  const PackedMatrix& matrix = gemm.matrix;
  const int width = matrix.result_width();
  const int per_panel = matrix.gated() ? kGatedWidth : kPanelWidth;
  const int first = panel * per_panel;
  const int count = std::min(per_panel, width - first);
  PanelTask task;  // Zeroing it all would be slow.
  task.groups = matrix.groups;
  task.words = matrix.Words(block.index, panel * kPanelWidth, 0);
  task.columns = matrix.gated() ? kGatedWidth + count : count;
  task.count = block.count;
  for (int r = 0; r < block.count; ++r) {
    const int source = gemm.sources == nullptr ? block.first + r : gemm.sources[block.first + r];
    task.rows[r] = gemm.inputs + source * matrix.row_bytes();
    HWY_UNROLL(8)
    for (int i = 0; i < kPanelWidth; i += kLanes) hn::Store(hn::Zero(kF32), kF32, &task.sums[r][i]);
  }
  MultiplyPanel<Machine>(matrix, task);
  FinishPanel(gemm, block, first, count, task);
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
