// The rows of the draft layer. Which drafts a step accepts is known only on the device, so the
// positions of the new ones are worked out there.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/rows/rows.h"
#include "device/blocks.h"

namespace waybill::cuda {

struct ProposalInfo {
  uint64_t noise_stream;
  int32_t first_draw, verified;
  int32_t page_table;
};

// The host writes the first five. Kernels read tables before their predecessor has ended, so each
// draft has rows and draws of its own.
struct DraftTable {
  StepCounts* counts = nullptr;   // [draft]
  RowInfo* successors = nullptr;  // One for each row. A token below 0 is ~draw.
  ProposalInfo* proposals = nullptr;
  RowInfo* planned_rows = nullptr;           // [proposal]: only the partials are set.
  AttentionTask* attention_tasks = nullptr;  // For the furthest position that a draft may have.
  RowInfo* rows = nullptr;                   // These three are [draft][capacity].
  Draw* draws = nullptr;
  DrawResult* results = nullptr;
  int capacity = 0;
};

struct JoinArguments {
  StepTable target;
  const DrawResult* target_results;
  DraftTable drafts;
  JoinBlock block;
  Residual residual;  // Settled. Is left zero, for the projection to be added to.
  Turns turns;
  RowBuffer out;  // The projection's input.
};

void JoinSuccessors(const JoinArguments& arguments, int rows, cudaStream_t stream);

struct ProposalArguments {
  JoinArguments join;
  int draft;
  const Bf16* joined;  // The projection of the step's rows. Draft 0 takes its residual from it.
  std::span<int> expert_counts;  // To be cleared.
};

// Also writes the draft's rows and draws.
void JoinProposals(const ProposalArguments& arguments, int proposals, cudaStream_t stream);

}  // namespace waybill::cuda
