#pragma once

#include "cuda/attention/attention.h"
#include "cuda/exchange/exchange.h"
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
  cudaStream_t side_stream = nullptr;
  cudaEvent_t event = nullptr;  // Carries each dependence between the two.
};

size_t PageBytes(const DecoderShape& shape);

// Turns one pass's half-layers into kernel launches for a bucket. The MoE layer's are in
// launcher_experts.cc.
class Launcher final : public Operations {
 public:
  // `exchange` is null on a lone rank.
  Launcher(const StepContext& context, const Bucket& bucket, Exchange* exchange);

  void Embed(const Matrix& table) override;
  void Attend(const AttentionBlock& block) override;
  void FeedForward(const DenseBlock& block) override;
  void Route(const MoeBlock& block) override;
  void RunExperts(const MoeBlock& block) override;
  void Combine(const MoeBlock& block) override;
  void Head(const HeadBlock& block) override;
  void Sample() override;
  void JoinSuccessors(const JoinBlock& block) override;
  void WriteCache(const AttentionBlock& block) override;
  int drafts() const override { return bucket_.drafts; }
  void JoinProposals(const JoinBlock& block, int draft) override;

  // With what the last half-layer left pending.
  const Residual& residual() const { return residual_; }

 private:
  // The rows that the half-layers now act on: the step's, or one draft's.
  struct Rows {
    StepTable table;
    int count = 0;
    int draws = 0;
    int attention_warpgroups = 1;
    std::span<const int> of_ranks;
    float* logits = nullptr;
    DrawResult* results = nullptr;
    bool drafted = false;
  };

  // A layer's text experts on this rank, or its image experts.
  struct ExpertGroup {
    const Matrix& gate_up;
    const Matrix& down;
    const int* places;  // Of its rows alone.
    Bf16* hidden;       // Takes SwiGLU's output.
    int first_matrix = 0;
    const int* first_row = nullptr;  // As in RowGroups.
  };

  RowBuffer DenseInput(const Matrix& matrix) const;
  unsigned* NextTickets();

  // Adds what is pending to the residual, and normalizes it into `out` if there is a norm.
  void Settle(const float* norm, const RowBuffer& out);
  void LeavePending(float scale);
  Gemm DenseGemm(const Linear& linear, Bf16* out);
  void MultiplyDense(const Linear& linear, Bf16* out);
  void RunMlp(const Mlp& mlp, Bf16* out, int multiprocessors);

  AttentionArguments PrepareAttention(const AttentionBlock& block);
  JoinArguments JoinOf(const JoinBlock& block) const;

  int LayerOf(const MoeBlock& block) const;
  int ExpertStride(const MoeBlock& block) const;
  ExpertRows ExpertRowsFor(const MoeBlock& block, const Matrix& matrix, int records) const;
  ExpertOutputs OutputsOf(const MoeBlock& block) const;
  Records OwnRecords() const;
  void RunGroup(const MoeBlock& block, const ExpertGroup& group, int records, int tokens);
  void RunHeldExperts(const MoeBlock& block, int records, int tokens);
  bool SharesAside(const MoeBlock& block) const;
  int SideMultiprocessors(const MoeBlock& block) const;
  void Order(cudaStream_t first, cudaStream_t then) const;
  void RunSharedAside(const MoeBlock& block);
  void RunExchange(const MoeBlock& block);

  const StepContext& context_;
  const DecoderShape& shape_;
  const Scratch& scratch_;
  const Bucket& bucket_;
  Exchange* exchange_;
  cudaStream_t stream_;  // That launches now go to.
  Rows rows_;
  Residual residual_;
  int launches_with_tickets_ = 0;
  int side_launches_ = 0;
};

}  // namespace waybill::cuda
