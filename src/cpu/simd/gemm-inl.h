// A block of rows times one panel, for every scheme. Each output equals reference::Dot().
#if defined(WAYBILL_CPU_SIMD_GEMM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_GEMM_INL_H_
#undef WAYBILL_CPU_SIMD_GEMM_INL_H_
#else
#define WAYBILL_CPU_SIMD_GEMM_INL_H_
#endif

#include "cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

using PanelSums = float[kPanelWidth];

// One group of a panel, and the rows of one tile.
struct GroupTask {
  const uint32_t* words;
  const std::byte* const* rows;
  int group;
  bool one_scale_per_row;  // Then it is applied after the last group.
  PanelSums* sums;
};

template <Format kFormat>
HWY_INLINE void AddScaled(const GroupTask& task, int row, int column, float row_scale, Floats dot) {
  Floats scale = Splat(1);
  if constexpr (HasScales(kFormat)) {
    const uint32_t* scales = task.words + Product(LinesPerGroup(kFormat), kPanelWidth);
    scale =
        hn::Mul(hn::LoadU(kF32, reinterpret_cast<const float*>(scales) + column), Splat(row_scale));
  }
  float* sum = &task.sums[row][column];
  hn::Store(hn::MulAdd(dot, scale, hn::Load(kF32, sum)), kF32, sum);
}

template <Format kFormat, int kRows>
void AddFloatGroup(GroupTask task) {
  using Tile = FloatTile<kRows>;
  const float* codes[kRows];
  float scales[kRows];
  for (int r = 0; r < kRows; ++r) {
    const FloatGroup& group = reinterpret_cast<const FloatGroup*>(task.rows[r])[task.group];
    codes[r] = group.codes;
    scales[r] = task.one_scale_per_row ? 1 : group.scale;
  }
  HWY_UNROLL(1)
  for (int column = 0; column < kPanelWidth; column += Tile::kColumns) {
    Tile tile;
    tile.template AddLines<kFormat>(codes, task.words + column, LinesPerGroup(kFormat));
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * Tile::kVectors; ++i) {
      const int r = i / Tile::kVectors;
      const int v = i % Tile::kVectors;
      AddScaled<kFormat>(task, r, column + v * kLanes, scales[r], tile.sums[r][v]);
    }
  }
}

template <Format kFormat, int kRows>
void AddIntGroup(GroupTask task) {
  using Tile = IntTile<kFormat, kRows>;
  const IntGroup* groups[kRows];
  float scales[kRows];
  for (int r = 0; r < kRows; ++r) {
    groups[r] = reinterpret_cast<const IntGroup*>(task.rows[r]) + task.group;
    scales[r] = task.one_scale_per_row ? 1 : groups[r]->scale;
  }
  HWY_UNROLL(1)
  for (int column = 0; column < kPanelWidth; column += Tile::kColumns) {
    Tile tile(groups, task.words + column);
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * Tile::kVectors; ++i) {
      const int r = i / Tile::kVectors;
      const int v = i % Tile::kVectors;
      AddScaled<kFormat>(task, r, column + v * kLanes, scales[r],
                         hn::ConvertTo(kF32, tile.sums[r][v]));
    }
  }
}

using GroupKernel = void (*)(GroupTask);

// The kernel for as many of `rows` as fit a tile.
template <int kRows = kTileRows>
GroupKernel ChooseKernel(const PackedMatrix& matrix, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return ChooseKernel<kRows - 1>(matrix, rows);
  }
  if (matrix.integer_rows()) {
    return matrix.format == Format::kInt4 ? AddIntGroup<Format::kInt4, kRows>
                                          : AddIntGroup<Format::kInt8, kRows>;
  }
  constexpr GroupKernel kByFormat[] = {
      AddFloatGroup<Format::kF32, kRows>, AddFloatGroup<Format::kBf16, kRows>,
      AddFloatGroup<Format::kE4m3, kRows>, AddFloatGroup<Format::kInt8, kRows>,
      AddFloatGroup<Format::kInt4, kRows>};
  return kByFormat[static_cast<int>(matrix.format)];
}

inline float RowScale(const PackedMatrix& matrix, const std::byte* row) {
  if (!matrix.one_scale_per_row()) return 1;
  return matrix.integer_rows() ? reinterpret_cast<const IntGroup*>(row)->scale
                               : reinterpret_cast<const FloatGroup*>(row)->scale;
}

inline void FinishRow(const Gemm& gemm, int row, int panel, float row_scale, const float* sums) {
  const int width = gemm.matrix.result_width();
  const int per_panel = gemm.matrix.gated() ? kGatedWidth : kPanelWidth;
  const int first = panel * per_panel;
  const auto linear = [&](int part, int output) HWY_ATTR {
    const Floats sum = hn::Load(kF32, &sums[part * kGatedWidth + output - first]);
    const Floats y = hn::Mul(sum, Splat(row_scale));
    if (gemm.bias == nullptr) return y;
    return hn::Add(y, LoadAt(gemm.bias + Product(part, width), output, width));
  };
  float* out = gemm.out + Product(row, width);
  for (int output = first; output < std::min(first + per_panel, width); output += kLanes) {
    Floats y = linear(0, output);
    if (gemm.matrix.gated()) {
      const Floats gate = RoundBf16(y);
      y = RoundBf16(hn::Mul(hn::Mul(gate, Sigmoid(gate)), RoundBf16(linear(1, output))));
    } else if (gemm.finish == Finish::kRound) {
      y = RoundBf16(gemm.weights == nullptr ? y : hn::Mul(y, Splat(gemm.weights[row])));
    } else if (gemm.finish == Finish::kDivide) {
      y = hn::Div(y, Splat(gemm.constant));
    } else {
      y = hn::MulAdd(Splat(gemm.constant), RoundBf16(y), LoadAt(out, output, width));
    }
    StoreAt(y, out, output, width);
  }
}

inline void Multiply(const Gemm& gemm, const RowBlock& block, int panel) {
  const PackedMatrix& matrix = gemm.matrix;
  HWY_ALIGN PanelSums sums[kBlockRows];
  const std::byte* rows[kBlockRows];
  for (int r = 0; r < block.count; ++r) {
    const int source = gemm.sources == nullptr ? block.first + r : gemm.sources[block.first + r];
    rows[r] = gemm.inputs + source * matrix.row_bytes();
    std::fill_n(sums[r], kPanelWidth, 0.0f);
  }
  const GroupKernel whole = ChooseKernel(matrix, kTileRows);
  const GroupKernel last = ChooseKernel(matrix, block.count % kTileRows);
  for (int group = 0; group < matrix.groups; ++group) {
    const uint32_t* words = matrix.Words(block.index, panel * kPanelWidth, group);
    for (int r = 0; r < block.count; r += kTileRows) {
      const GroupKernel kernel = r + kTileRows <= block.count ? whole : last;
      kernel({words, rows + r, group, matrix.one_scale_per_row(), sums + r});
    }
  }
  for (int r = 0; r < block.count; ++r) {
    FinishRow(gemm, block.first + r, panel, RowScale(matrix, rows[r]), sums[r]);
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
