#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"
#include "device/arena_layout.h"

namespace waybill::cpu {

// Sized for the largest image, and empty without a tower. bf16 values are held as floats.
struct TowerScratch {
  TowerScratch(const DecoderShape& shape, const StepLimits& limits, int threads,
               ArenaLayout& layout);

  float* residual = nullptr;  // In the end, the features.
  std::byte* inputs = nullptr;
  float* outputs = nullptr;
  RowBlock* blocks = nullptr;
  float* turns = nullptr;     // [patch][cosines, sines]
  std::byte* keys = nullptr;  // And values: one layer's pages.
  size_t work_size = 0;
  float* work = nullptr;  // [thread][work_size]
};

// The vision tower on the decoder's kernels. Must not outlive its arguments.
class Tower final : private TowerOperations {
 public:
  Tower(const DecoderShape& decoder, const TowerScratch& scratch, const Kernels& kernels,
        ThreadPool& pool, TowerPass pass);

  // [cell][hidden], valid until the next call.
  const float* Features(const Image& image);

 private:
  void Multiply(const Linear& linear) override;
  void Normalize(ToResidual effect, const LayerNorm& norm, NextRows next) override;
  void Activate(Activation activation) override;
  void Attend() override;
  void Finish(const Vector& norm) override;

  // fill(row, values) writes each row of the next input.
  template <class Fill>
  void MakeInputs(int rows, int width, const Fill& fill);
  void WriteTurns(int patch, int cell_columns);
  float* Output(int row) const { return scratch_.outputs + Product(row, width_); }
  float* Turns(int patch) const { return scratch_.turns + Product(patch, 2, attention_.head_dim); }

  const DecoderShape& decoder_;
  const DecoderShape attention_;
  const TowerScratch& scratch_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  TowerPass pass_;
  std::array<std::vector<Bf16>, 2> activations_;  // Each of every bf16.
  std::vector<PageId> pages_;

  std::optional<ImageKey> held_;
  int rows_ = 0;
  int width_ = 0;  // Of the output.
};

}  // namespace waybill::cpu
