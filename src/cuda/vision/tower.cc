#include "cuda/vision/tower.h"

#include <algorithm>
#include <utility>

#include "cuda/check.h"
#include "cuda/gemm/gemm.h"
#include "image/patches.h"

namespace waybill::cuda {

TowerScratch LayOutTower(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena) {
  const VisionShape& vision = shape.vision;
  if (!vision) return {};
  // Whole tiles of patches are whole runs of kRowAlignment cells too.
  const size_t patches = RoundUp(limits.image_cells * kCellPatches, kPatchTile);
  const size_t cells = patches / kCellPatches;
  const int widest = PaddedWidth(std::max({kPatchValues, 3 * vision.width, vision.mlp_width}));
  const int hidden = PaddedWidth(shape.hidden);
  return {.rgb = arena.Take<uint8_t>(patches * kPatchValues),
          .counts = arena.Take<int>(2),
          .tickets = arena.Take<unsigned>(1),
          .residual = arena.Take<float>(cells * std::max(vision.cell_width(), hidden)),
          .input = arena.TakeBytes(patches * widest * sizeof(Bf16)),
          .output = arena.Take<Bf16>(std::max(patches * widest, cells * hidden)),
          .by_head = arena.Take<Bf16>(
              Product(3, vision.heads, patches, PaddedPatchHead(vision.head_dim())))};
}

Tower::Tower(const DecoderShape& decoder, const TowerScratch& scratch, int multiprocessors,
             cudaStream_t stream, TowerPass pass)
    : decoder_(decoder),
      scratch_(scratch),
      multiprocessors_(multiprocessors),
      stream_(stream),
      pass_(std::move(pass)) {}

void Tower::Supply(const ImageRows& rows, float* residual) {
  if (held_ != rows.image->key()) Encode(*rows.image);
  const size_t stride = PaddedWidth(decoder_.hidden);
  Check(cudaMemcpyAsync(
      residual + rows.rows.first * stride, scratch_.residual + rows.first_cell * stride,
      rows.rows.count * stride * sizeof(float), cudaMemcpyDeviceToDevice, stream_));
}

// A copy from pageable memory has read its source by the time that it returns.
void Tower::Encode(const Image& image) {
  held_ = image.key();
  counts_ = {image.cells() * kCellPatches, image.cells()};
  in_cells_ = 0;
  const std::vector<uint8_t>& rgb = image.bitmap().rgb;
  Check(cudaMemcpyAsync(scratch_.rgb, rgb.data(), rgb.size(), cudaMemcpyHostToDevice, stream_));
  Check(cudaMemcpyAsync(scratch_.counts, counts_.data(), sizeof(counts_), cudaMemcpyHostToDevice,
                        stream_));
  CutPatches(scratch_.rgb, image.columns(), counts_[0], Input(kPatchValues), stream_);
  pass_(*this);
}

RowBuffer Tower::Input(int width) const {
  return {.values = scratch_.input,
          .capacity = RoundUp(counts_[in_cells_], kRowAlignment),
          .groups = GroupsOf(width)};
}

void Tower::Multiply(const Linear& linear) {
  const int rows = counts_[in_cells_];
  output_ = {scratch_.output, rows, linear.weights.shape.outputs()};
  cuda::Multiply(
      {.weights = linear.weights,
       .input = Input(linear.weights.shape.inputs),
       .groups = {.counts = scratch_.counts + in_cells_, .most_each = rows, .expected_total = rows},
       .output = {.values = output_.values, .bias = linear.bias.data},
       .needs = Needs::kRowsAndCounts,
       .tickets = scratch_.tickets},
      multiprocessors_, stream_);
}

void Tower::Normalize(ToResidual effect, const LayerNorm& norm, NextRows next) {
  int width = output_.width;
  if (next == NextRows::kTwice) width *= 2;
  if (next == NextRows::kCells) {
    width *= kCellPatches;
    in_cells_ = 1;
  }
  NormalizeTowerRows(
      {output_, scratch_.residual, effect, norm, decoder_.vision.norm_epsilon, next, Input(width)},
      stream_);
}

void Tower::Activate(Activation activation) {
  ActivateTowerRows(output_, activation, Input(output_.width), stream_);
}

void Tower::Attend() {
  const VisionShape& vision = decoder_.vision;
  PatchAttention arguments = {.qkv = output_,
                              .heads = vision.heads,
                              .head_dim = vision.head_dim(),
                              .cell_columns = held_->columns,
                              .by_head = scratch_.by_head,
                              .out = Input(vision.width)};
  std::ranges::copy(vision.frequencies, arguments.frequencies.begin());
  AttendPatches(arguments, stream_);
}

void Tower::Finish(const Vector& norm) {
  WriteFeatures(output_, norm.data, decoder_.norm_epsilon, scratch_.residual, stream_);
}

}  // namespace waybill::cuda
