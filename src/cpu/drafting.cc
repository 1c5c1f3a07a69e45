// The executor's steps into and out of the draft layer, which itself runs as any other does.
#include <algorithm>

#include "cpu/executor.h"

namespace waybill::cpu {
namespace {

// A failed draw ends its request, so any token will do.
TokenId ValidToken(const DrawResult& result) { return result.token == kNoToken ? 0 : result.token; }

int LastAcceptedDraw(const Step& step, const Proposal& proposal, const DrawResult* results) {
  const int last = proposal.first_draw + proposal.verified;
  int draw = proposal.first_draw;
  while (draw < last && results[draw].token == step.tokens[step.draws[draw + 1].row]) ++draw;
  return draw;
}

}  // namespace

int CpuExecutor::drafts() const {
  int most = step_->drafts;
  for (const RankLoad& load : step_->loads) most = std::max(most, load.drafts);
  return most;
}

void CpuExecutor::JoinSuccessors(const JoinBlock& block) {
  Join(block, [&](int row) {
    const Successor& successor = step_->successors[row];
    return successor.draw < 0 ? successor.token : ValidToken(scratch_.draws[successor.draw]);
  });
}

void CpuExecutor::JoinProposals(const JoinBlock& block, int draft) {
  draft_ = draft;
  rows_ = draft < step_->drafts ? proposals_ : 0;
  if (draft == 0) return TakeAcceptedRows();
  Join(block, [&](int row) { return scratch_.drafts[row * step_->drafts + draft - 1]; });
}

void CpuExecutor::TakeAcceptedRows() {
  for (int row = 0; row < rows_; ++row) {
    const Proposal& proposal = step_->proposals[row];
    const int draw = LastAcceptedDraw(*step_, proposal, scratch_.draws);
    const Draw& accepted = step_->draws[draw];
    std::copy_n(Residual(accepted.row), shape_.hidden,
                scratch_.accepted_rows + Product(row, shape_.hidden));
    scratch_.draft_draws[row] = {.temperature = accepted.temperature,
                                 .top_k = accepted.top_k,
                                 .top_p = accepted.top_p,
                                 .min_p = accepted.min_p,
                                 .edits = accepted.edits};
    const Range& range = step_->ranges[proposal.range];
    const int rejected = proposal.first_draw + proposal.verified - draw;
    scratch_.places[row] = {step_->pages.data() + range.first_page,
                            range.first_position + range.count - rejected};
    WriteTurns(row);
  }
  std::copy_n(scratch_.accepted_rows, Product(rows_, shape_.hidden), scratch_.residual);
}

void CpuExecutor::Join(const JoinBlock& block, const std::function<TokenId(int)>& token) {
  const PackedMatrix table(block.embedding);
  const Reader projection = DenseReader(block.projection.weights);
  const auto normalize = [&](const Vector& norm, float* values) {
    kernels_.normalize(std::span(values, shape_.hidden), norm.data, shape_.norm_epsilon, values);
  };
  pool_.For(rows_, [&](int row, int thread) {
    float* embedding = Work(thread);
    kernels_.embed(table, token(row), 1, embedding);
    normalize(block.embedding_norm, embedding);
    float* state = embedding + shape_.hidden;
    std::copy_n(Residual(row), shape_.hidden, state);
    if (block.state_norm) normalize(block.state_norm, state);
    normalize(block.hidden_norm, state);
    kernels_.quantize(Work(thread), projection.matrix,
                      projection.inputs + row * projection.matrix.row_bytes());
    ++scratch_.places[row].position;
    WriteTurns(row);
  });
  RunLinear(block.projection, Finish::kRound, scratch_.residual);
}

void CpuExecutor::SampleDrafts() {
  pool_.For(rows_, [&](int row, int thread) {
    Draw& draw = scratch_.draft_draws[row];
    draw.noise_key =
        DeriveKey(step_->proposals[row].noise_stream, scratch_.places[row].position + 1);
    const float* logits = scratch_.draft_logits + Product(row, shape_.vocabulary);
    scratch_.drafts[row * step_->drafts + draft_] = ValidToken(kernels_.draw({
        .draw = draw,
        .logits = std::span(logits, shape_.vocabulary),
        .edits = std::span(step_->edits).subspan(draw.edits.first, draw.edits.count),
        .work = Work(thread),
    }));
  });
}

std::vector<float> CpuExecutor::ReadDraftLogits() {
  return {scratch_.draft_logits, scratch_.draft_logits + Product(proposals_, shape_.vocabulary)};
}

}  // namespace waybill::cpu
