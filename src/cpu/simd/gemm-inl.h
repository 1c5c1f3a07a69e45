// A block of rows times one panel, for every scheme. Each output equals reference::Dot().
//
// Tiles decode the weights in registers as they stream by. Where that is costly and there are many
// rows, a tile's columns of a group are decoded once instead, into the first-level cache.
#if defined(WAYBILL_CPU_SIMD_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_GEMM_INL_H_
#undef WAYBILL_CPU_SIMD_GEMM_INL_H_
#else
#define WAYBILL_CPU_SIMD_GEMM_INL_H_
#endif

#include "cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// The least distance by which requests for weights run ahead of their use, in each stream.
constexpr size_t kLeadBytes = 1024;

using PanelSums = float[kPanelWidth];

// A block's rows, and their sums for one panel.
struct PanelTask {
  HWY_INLINE Columns From(int column) const {
    return {words + column / kStripWidth * stream_words, kStripWidth, stream_words};
  }

  template <Format kFormat, class Group>
  HWY_INLINE void NextGroup() {
    words += GroupWords(kFormat);
    for (int r = 0; r < count; ++r) rows[r] += sizeof(Group);
  }

  const uint32_t* words;  // Of the current group.
  size_t stream_words;
  int groups;
  int columns;  // Those after them are padding.
  int count;
  const std::byte* rows[kBlockRows];  // Each one's current group.
  HWY_ALIGN PanelSums sums[kBlockRows];
};

// The line that follows a group's codes.
template <Format kFormat>
HWY_INLINE Columns ScalesOf(Columns weights) {
  weights.words += LinesPerGroup(kFormat) * weights.line_stride;
  return weights;
}

// Adds a tile's products, which are floats or integers, to the sums of the groups before.
template <bool kScaled, class Group, class Dots, int kRows, int kVectors>
HWY_INLINE void AddScaled(const Dots (&dots)[kRows][kVectors], Groups<Group> rows, Columns scales,
                          float* sums) {
  ForEachSum<kRows, kVectors>([&](int r, int v) HWY_ATTR {
    Floats dot;
    if constexpr (std::is_same_v<Dots, Ints>) {
      dot = hn::ConvertTo(kF32, dots[r][v]);
    } else {
      dot = dots[r][v];
    }
    Floats scale = Splat(1);
    if constexpr (kScaled) {
      scale = hn::Mul(FromBits(scales.Load(0, v)), Splat(rows[r].scales.group));
    }
    float* sum = sums + Product(r, kPanelWidth) + Product(v, kLanes);
    hn::Store(hn::MulAdd(dot, scale, hn::Load(kF32, sum)), kF32, sum);
  });
}

// How one of the tiles that share a group reads ahead. Each asks for a part of what is to come.
struct Pacing {
  size_t lead;
  size_t pace;
};

// One tile's rows, from `first` on, times one group of packed weights.
template <class Machine, Format kFormat, class Group, int kRows = Machine::kDecodingRows>
HWY_NOINLINE HWY_FLATTEN void AddPacked(PanelTask& task, int first, Pacing pacing) {
  if constexpr (kRows > 1) {
    if (task.count - first < kRows) {
      return AddPacked<Machine, kFormat, Group, kRows - 1>(task, first, pacing);
    }
  }
  constexpr bool kIntegers = std::is_same_v<Group, IntGroup>;
  // Other formats need registers to decode, or are a router's, which seldom fills a panel.
  constexpr int kVectors = Machine::TileVectors(kRows, kIntegers || kFormat == Format::kBf16);
  const Groups<Group> rows = {task.rows + first};
  HWY_UNROLL(1)
  for (int column = 0; column < task.columns; column += kVectors * kLanes) {
    const Columns weights = task.From(column);
    ReadAhead<kVectors * kLanes / kStripWidth> ahead(
        weights.words, pacing.lead, weights.strip_stride * sizeof(uint32_t), pacing.pace);
    float* sums = &task.sums[first][column];
    if constexpr (HasScales(kFormat)) ahead.Fetch();
    if constexpr (kIntegers) {
      const IntTile<Machine, kFormat, kRows, kVectors> tile(rows, weights, ahead);
      AddScaled<HasScales(kFormat)>(tile.sums, rows, ScalesOf<kFormat>(weights), sums);
    } else {
      FloatTile<kRows, kVectors> tile;
      tile.template AddLines<kFormat>([&](int r) { return rows[r].codes; }, weights,
                                      LinesPerGroup(kFormat), ahead);
      AddScaled<HasScales(kFormat)>(tile.sums, rows, ScalesOf<kFormat>(weights), sums);
    }
  }
}

template <class Machine, Format kFormat, class Group>
void MultiplyPacked(PanelTask& task) {
  constexpr size_t kGroupBytes = GroupWords(kFormat) * sizeof(uint32_t);
  const int tiles = CeilDiv(task.count, Machine::kDecodingRows);
  const size_t pace = CeilDiv(kCacheLineBytes, tiles);
  // The first of several passes over a group must find more of it there.
  const size_t passes =
      Product(tiles, std::is_same_v<Group, IntGroup> ? PassesFor<Machine>(kFormat) : 1);
  const size_t lead = kLeadBytes + kGroupBytes - kGroupBytes / passes;
  const size_t share = kGroupBytes / tiles;
  for (int group = 0; group < task.groups; ++group) {
    for (int tile = 0; tile < tiles; ++tile) {
      AddPacked<Machine, kFormat, Group>(task, tile * Machine::kDecodingRows,
                                         {lead + tile * share, pace});
    }
    task.NextGroup<kFormat, Group>();
  }
}

// One tile's rows times the columns from `column` on, as floats in `decoded`: [input][column].
template <int kVectors, int kRows = kTileRows>
HWY_NOINLINE HWY_FLATTEN void AddDecoded(PanelTask& task, int first, int column,
                                         const uint32_t* decoded, const uint32_t* scales) {
  if constexpr (kRows > 1) {
    if (task.count - first < kRows) {
      return AddDecoded<kVectors, kRows - 1>(task, first, column, decoded, scales);
    }
  }
  const Groups<FloatGroup> rows = {task.rows + first};
  FloatTile<kRows, kVectors> tile;
  ReadAhead<0> cached(decoded);
  tile.template AddLines<Format::kF32>([&](int r) { return rows[r].codes; },
                                       {decoded, tile.kColumns, kStripWidth}, kGroupSize, cached);
  AddScaled<true>(tile.sums, rows, {scales, 0, task.stream_words}, &task.sums[first][column]);
}

template <Format kFormat, int kColumns>
HWY_INLINE void DecodeGroup(Columns weights, uint32_t (&out)[kGroupSize][kColumns]) {
  for (int line = 0; line < LinesPerGroup(kFormat); ++line) {
    HWY_UNROLL(4)
    for (int column = 0; column < kColumns; column += kLanes) {
      const Words words = weights.Load(line, column / kLanes);
      HWY_UNROLL(8)
      for (int i = 0; i < CodesPerWord(kFormat); ++i) {
        hn::Store(BitsOf(Decode<kFormat>(words, i)), kU32,
                  &out[line * CodesPerWord(kFormat) + i][column]);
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

  constexpr int kVectors = Machine::TileVectors(kTileRows);
  constexpr int kColumns = kVectors * kLanes;
  const int lines_each = CeilDiv(LinesPerGroup(kFormat) + 1, CeilDiv(task.count, kTileRows));
  alignas(kCacheLineBytes) uint32_t decoded[kGroupSize][kColumns];
  for (int group = 0; group < task.groups; ++group) {
    for (int column = 0; column < task.columns; column += kColumns) {
      const Columns weights = task.From(column);
      DecodeGroup<kFormat>(weights, decoded);
      ReadAhead<kColumns / kStripWidth> ahead(weights.words, GroupWords(kFormat) * sizeof(uint32_t),
                                              weights.strip_stride * sizeof(uint32_t),
                                              kCacheLineBytes);
      for (int row = 0; row < task.count; row += kTileRows) {
        for (int line = 0; line < lines_each; ++line) ahead.Fetch();
        AddDecoded<kVectors>(task, row, column, decoded[0], ScalesOf<kFormat>(weights).words);
      }
    }
    task.NextGroup<kFormat, FloatGroup>();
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
  task.stream_words = matrix.stream_words;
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
