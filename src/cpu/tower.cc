#include "cpu/tower.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <utility>

#include "image/patches.h"

namespace waybill::cpu {
namespace {

// A decoder of one layer whose attention is the tower's.
DecoderShape AttentionShape(const VisionShape& vision) {
  const int dim = vision.head_dim();
  return {.layers = 1,
          .heads = vision.heads,
          .kv_heads = vision.heads,
          .head_dim = dim,
          .rope = {std::vector<float>(dim / 2)},
          .attention_scale = 1 / std::sqrt(static_cast<float>(dim))};
}

// Worked out in double, so that no library's last bit can show in a bf16.
std::vector<Bf16> Tabulate(double (*function)(double)) {
  std::vector<Bf16> table(1 << 16);
  for (size_t bits = 0; bits < table.size(); ++bits) {
    table[bits] = ToBf16(static_cast<float>(function(ToFloat({static_cast<uint16_t>(bits)}))));
  }
  return table;
}

double QuickGelu(double x) { return x / (1 + std::exp(-1.702 * x)); }
double Gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }

void Standardize(std::span<const float> row, const LayerNorm& norm, float epsilon, float* out) {
  const auto size = static_cast<double>(row.size());
  const double mean = std::accumulate(row.begin(), row.end(), 0.0) / size;
  double squares = 0;
  for (const float x : row) squares += (x - mean) * (x - mean);
  const double factor = 1 / std::sqrt(squares / size + epsilon);
  for (size_t i = 0; i < row.size(); ++i) {
    out[i] =
        static_cast<float>((row[i] - mean) * factor) * norm.weights.data[i] + norm.bias.data[i];
  }
}

}  // namespace

TowerScratch::TowerScratch(const DecoderShape& shape, const StepLimits& limits, int threads,
                           ArenaLayout& layout) {
  const VisionShape& vision = shape.vision;
  if (!vision) return;
  const size_t cells = limits.image_cells;
  const size_t patches = cells * kCellPatches;
  const int widest = std::max({kPatchValues, 3 * vision.width, vision.mlp_width});
  residual = layout.Take<float>(cells * std::max(vision.cell_width(), shape.hidden));
  inputs = layout.TakeBytes(patches * MaxRowBytes(widest));
  outputs = layout.Take<float>(std::max(patches * widest, cells * shape.hidden));
  blocks = layout.Take<RowBlock>(CeilDiv(patches, kBlockRows));
  turns = layout.Take<float>(patches * 2 * vision.head_dim());
  keys = layout.TakeBytes(CeilDiv(patches, kPageTokens) *
                          PageLayout(AttentionShape(vision)).page_bytes());
  work_size = RoundUp(std::max(widest, 2 * vision.cell_width()), kVirtualLanes);
  work = layout.Take<float>(threads * work_size);
}

Tower::Tower(const DecoderShape& decoder, const TowerScratch& scratch, const Kernels& kernels,
             ThreadPool& pool, TowerPass pass)
    : decoder_(decoder),
      attention_(AttentionShape(decoder.vision)),
      scratch_(scratch),
      kernels_(kernels),
      pool_(pool),
      pass_(std::move(pass)),
      activations_{Tabulate(QuickGelu), Tabulate(Gelu)} {}

template <class Fill>
void Tower::MakeInputs(int rows, int width, const Fill& fill) {
  const PackedMatrix reader({.shape = {.inputs = width}});
  pool_.For(rows, [&](int row, int thread) {
    float* values = scratch_.work + thread * scratch_.work_size;
    fill(row, values);
    kernels_.quantize(values, reader, scratch_.inputs + row * reader.row_bytes());
  });
  rows_ = rows;
}

const float* Tower::Features(const Image& image) {
  if (held_ == image.key()) return scratch_.residual;
  MakeInputs(image.cells() * kCellPatches, kPatchValues, [&](int patch, float* values) {
    for (int i = 0; i < kPatchValues; ++i) {
      values[i] = PatchValue(image.bitmap().rgb.data(), image.columns(), patch, i);
    }
    WriteTurns(patch, image.columns());
  });
  pages_.resize(CeilDiv(rows_, kPageTokens));
  std::iota(pages_.begin(), pages_.end(), 0);
  pass_(*this);
  held_ = image.key();
  return scratch_.residual;
}

void Tower::WriteTurns(int patch, int cell_columns) {
  const std::vector<float>& frequencies = decoder_.vision.frequencies;
  const PatchPlace place(patch, cell_columns);
  const size_t quarter = frequencies.size();
  std::array<float, kMaxHeadDim> angles;
  for (size_t pair = 0; pair < 2 * quarter; ++pair) {
    const auto position = static_cast<float>(pair < quarter ? place.row : place.column);
    angles[2 * quarter + pair] = position * frequencies[pair % quarter];
    angles[pair] = -angles[2 * quarter + pair];
  }
  kernels_.rope_turns(std::span(angles).first(4 * quarter), 1, 1, Turns(patch));
}

void Tower::Multiply(const Linear& linear) {
  const Gemm gemm = {.matrix = PackedMatrix(linear.weights),
                     .inputs = scratch_.inputs,
                     .bias = linear.bias.data,
                     .out = scratch_.outputs};
  const auto blocks = CutIntoBlocks(0, 0, rows_, scratch_.blocks) - scratch_.blocks;
  const int panels = gemm.matrix.panels;
  pool_.For(static_cast<int>(blocks) * panels, [&](int task, int /*thread*/) {
    kernels_.multiply(gemm, scratch_.blocks[task / panels], task % panels);
  });
  width_ = gemm.matrix.result_width();
}

void Tower::Normalize(ToResidual effect, const LayerNorm& norm, NextRows next) {
  const int joined = next == NextRows::kCells ? kCellPatches : 1;
  const int copies = next == NextRows::kTwice ? 2 : 1;
  MakeInputs(rows_ / joined, joined * copies * width_, [&](int next_row, float* values) {
    for (int part = 0; part < joined; ++part) {
      const int row = next_row * joined + part;
      const std::span residual(scratch_.residual + Product(row, width_), width_);
      const float* output = Output(row);
      for (float& x : residual) x = (effect == ToResidual::kAdds ? x : 0) + *output++;
      Standardize(residual, norm, decoder_.vision.norm_epsilon, values + Product(part, width_));
    }
    if (copies == 2) std::copy_n(values, width_, values + width_);
  });
}

void Tower::Activate(Activation activation) {
  const std::vector<Bf16>& table = activations_[static_cast<int>(activation)];
  MakeInputs(rows_, width_, [&](int row, float* values) {
    std::transform(Output(row), Output(row + 1), values,
                   [&](float x) { return ToFloat(table[ToBf16(x).bits]); });
  });
}

// The patches are cached as a sequence's positions, and each then asks as the last of them.
void Tower::Attend() {
  const PageLayout cache(attention_, scratch_.keys);
  const AttentionBlock block;
  pool_.For(attention_.heads * rows_, [&](int task, int /*thread*/) {
    const int row = task % rows_;
    kernels_.append_to_cache({attention_, cache, block, pages_.data(), row, Output(row)},
                             task / rows_, Turns(row));
  });
  // A head's result takes its query's place. Neighbouring tasks read the same keys.
  const int runs = CeilDiv(rows_, kRunRows);
  pool_.For(attention_.heads * runs, [&](int task, int /*thread*/) {
    const int row = task % runs * kRunRows;
    kernels_.attend({.first = {attention_, cache, block, pages_.data(), rows_ - 1, Output(row)},
                     .rows = std::min(kRunRows, rows_ - row),
                     .causal = false,
                     .qkv_stride = static_cast<size_t>(width_),
                     .out = Output(row),
                     .out_stride = static_cast<size_t>(width_)},
                    task / runs);
  });
  const int width = decoder_.vision.width;
  MakeInputs(rows_, width,
             [&](int row, float* values) { std::copy_n(Output(row), width, values); });
}

void Tower::Finish(const Vector& norm) {
  pool_.For(rows_, [&](int row, int /*thread*/) {
    kernels_.normalize({Output(row), Output(row + 1)}, norm.data, decoder_.norm_epsilon,
                       scratch_.residual + Product(row, width_));
  });
}

}  // namespace waybill::cpu
