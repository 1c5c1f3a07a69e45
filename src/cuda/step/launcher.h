#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/moe/routing.h"
#include "cuda/step/scratch.h"
#include "device/device.h"

namespace waybill::cuda {

// What stays the same from step to step.
struct StepContext {
  DecoderShape shape;
  Scratch scratch;
  std::byte* cache = nullptr;
  int multiprocessors = 0;
  cudaStream_t stream = nullptr;
};

size_t PageBytes(const DecoderShape& shape);

// Turns one pass's half-layers into kernel launches for a bucket.
class Launcher final : public Operations {
 public:
  Launcher(const StepContext& context, const Bucket& bucket);

  void Embed(const Matrix& table) override;
  void Attend(const AttentionBlock& block) override;
  void FeedForward(const DenseBlock& block) override;
  void Route(const MoeBlock& block) override;
  void RunExperts(const MoeBlock& block) override;
  void Combine(const MoeBlock& block) override;
  void Head(const HeadBlock& block) override;
  void Sample() override;

  // With what the last half-layer left pending.
  const Residual& residual() const { return residual_; }

 private:
  RowBuffer DenseInput(const Matrix& matrix) const;
  RowBuffer ExpertInput(const Matrix& matrix) const;
  int* CountsOf(const MoeBlock& block) const;
  ExpertId* RoutesOf(const MoeBlock& block) const;
  unsigned* NextTickets();

  // Adds what is pending to the residual, and normalizes it into `out` if there is a norm.
  void Settle(const float* norm, const RowBuffer& out);
  void MultiplyDense(const Linear& linear, Bf16* out);
  void MultiplyExperts(const MoeBlock& block, const Matrix& matrix, const float* row_weights,
                       Needs needs);

  const StepContext& context_;
  const DecoderShape& shape_;
  const Scratch& scratch_;
  const StepTable& table_;
  Bucket bucket_;
  int expert_stride_;  // As in ExpertRows.
  Residual residual_;
  int launches_with_tickets_ = 0;
};

}  // namespace waybill::cuda
