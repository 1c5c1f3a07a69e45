#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cpu/exchange.h"
#include "cpu/kernels.h"
#include "cpu/mapped_arena.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"
#include "device/device.h"

namespace waybill::cpu {

// Cuts each half-layer into the kernels' tasks, and runs them on the pool. Tasks divide outputs,
// never a sum, so the number of threads changes no bit.
class CpuExecutor final : public Executor, private Operations {
 public:
  static size_t ScratchBytes(const DecoderShape& shape, const StepLimits& limits, int threads);

  CpuExecutor(const DecoderShape& shape, const StepLimits& limits, const Kernels& kernels,
              ThreadPool& pool);

  void Connect(const Link& link) override;
  void Disconnect() override;
  void Bind(const Arena& cache, Pass pass) override;
  void BindTower(TowerPass pass) override;
  StepResult Run(const Step& step) override;
  void Release() override { arena_.Release(/*keep=*/false); }
  void Restore() override { arena_.Restore(); }
  std::vector<float> ReadLogits() override;
  std::vector<float> ReadResidual() override;
  std::vector<float> ReadDraftLogits() override;

 private:
  // A matrix that is about to read rows, and where they go.
  struct Reader {
    PackedMatrix matrix;
    std::byte* inputs;
  };

  void Embed(const Matrix& table) override;
  void Attend(const AttentionBlock& block) override;
  void FeedForward(const DenseBlock& block) override;
  void Head(const HeadBlock& block) override;
  void Sample() override;
  void WriteCache(const AttentionBlock& block) override;

  // These are in experts.cc.
  void Route(const MoeBlock& block) override;
  void RunExperts(const MoeBlock& block) override;
  void Combine(const MoeBlock& block) override;
  // The most rows that any rank has in this half-layer.
  int MostRows() const;
  // Runs this rank's experts, and leaves their outputs in the slots.
  void Serve(const MoeBlock& block, const RoutedRows& rows);
  // Likewise for one group, whose blocks have indices of its own matrices.
  void ServeGroup(const Matrix& gate_up, const Matrix& down, const RoutedRows& rows,
                  std::span<const RowBlock> blocks);
  // Fills the slots, and returns them in blocks of one expert each.
  std::span<RowBlock> SortByExpert(const RoutedRows& rows, int experts);
  std::span<ExpertId> Routes(int row, const MoeBlock& block) const;

  // These are in drafting.cc.
  void JoinSuccessors(const JoinBlock& block) override;
  int drafts() const override;
  void JoinProposals(const JoinBlock& block, int draft) override;
  void TakeAcceptedRows();
  // Moves each row one position on, and joins its residual with token(row).
  void Join(const JoinBlock& block, const std::function<TokenId(int)>& token);
  void SampleDrafts();

  void PlaceRows();
  // Fills the list of runs that attend together, and returns its length.
  int CutIntoRuns();
  void WriteTurns(int row);
  void SupplyFeatures();
  StepResult Results() const;

  // Quantizes the norm of the residual for each reader. `sources` picks rows, if it is not null.
  void Normalize(const Vector& norm, std::span<const Reader> readers, int rows,
                 const int32_t* sources = nullptr);
  void Quantize(const float* values, int rows, const Reader& reader);
  void Multiply(const Gemm& gemm, std::span<const RowBlock> blocks);
  void Multiply(const Gemm& gemm, int rows);
  void RunHead(const HeadBlock& block, int rows, const int32_t* sources, float* logits);
  // Both read the dense inputs.
  void RunLinear(const Linear& linear, Finish finish, float* out);
  void RunMlp(const Mlp& mlp, Finish finish, float* out);

  Reader DenseReader(const Matrix& matrix) const;
  AttentionRow Describe(int row, const AttentionBlock& block) const;
  float* Residual(int row) const;
  float* Turns(int row) const;
  float* Work(int thread) const;
  std::span<const float> Logits(int row) const;

  DecoderShape shape_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<float> signed_frequencies_;
  MappedArena arena_;
  Scratch scratch_;
  Exchange exchange_;  // Unused on one rank.
  PageLayout cache_;
  Pass pass_;
  std::optional<Tower> tower_;

  const Step* step_ = nullptr;      // Only during Run().
  int rows_ = 0;                    // The step's or, while drafting, one for each proposal.
  int draft_ = -1;                  // Which one is being made, if any.
  int proposals_ = 0;               // Kept for ReadDraftLogits().
  std::vector<int32_t> draw_rows_;  // Kept for ReadLogits().
};

}  // namespace waybill::cpu
