#pragma once

#include <optional>

#include "cuda/vision/kernels.h"
#include "device/arena_layout.h"
#include "device/blocks.h"
#include "device/step.h"

namespace waybill::cuda {

// Sized for the largest image, and empty without a tower.
struct TowerScratch {
  uint8_t* rgb = nullptr;
  int* counts = nullptr;  // Of the patches, and of the cells.
  unsigned* tickets = nullptr;
  float* residual = nullptr;  // In the end, the features.
  std::byte* input = nullptr;
  Bf16* output = nullptr;
  Bf16* by_head = nullptr;
};

TowerScratch LayOutTower(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena);

// Queues the vision tower on the step's stream, outside any graph. Must not outlive `decoder`.
class Tower final : private TowerOperations {
 public:
  Tower(const DecoderShape& decoder, const TowerScratch& scratch, int multiprocessors,
        cudaStream_t stream, TowerPass pass);

  // Writes the rows' features to their places in the step's residual.
  void Supply(const ImageRows& rows, float* residual);

 private:
  void Multiply(const Linear& linear) override;
  void Normalize(ToResidual effect, const LayerNorm& norm, NextRows next) override;
  void Activate(Activation activation) override;
  void Attend() override;
  void Finish(const Vector& norm) override;

  void Encode(const Image& image);
  RowBuffer Input(int width) const;

  const DecoderShape& decoder_;
  TowerScratch scratch_;
  int multiprocessors_;
  cudaStream_t stream_;
  TowerPass pass_;

  std::optional<ImageKey> held_;
  std::array<int, 2> counts_ = {};
  int in_cells_ = 0;  // Which of the counts is that of the next input's rows.
  TowerRows output_;
};

}  // namespace waybill::cuda
