#include "cuda/drafts/drafts.h"
#include "cuda/launch.cuh"
#include "cuda/rows/embed.cuh"

namespace waybill::cuda {
namespace {

size_t StagedBytes(const JoinArguments& a) {
  return Product(a.out.groups, kGroupSize, sizeof(Bf16));
}

// The second half starts at any column, so the two meet in shared memory.
__device__ void Join(const JoinArguments& a, int row, TokenId token) {
  extern __shared__ uint4 chunks[];
  auto* staged = reinterpret_cast<__nv_bfloat16*>(chunks);
  const int hidden = a.residual.hidden;
  const auto stage = [&](Piece& x, const Vector& norm, int first) {
    RmsNorm(x, LoadNormWeights(norm.data, hidden), a.residual);
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      const int column = threadIdx.x * kPieceSize + i;
      if (column < hidden) staged[first + column] = __float2bfloat16_rn(x.values[i]);
    }
  };
  Piece embedding = LoadEmbedding(a.block.embedding, max(token, 0));  // A draw may have failed.
  Piece state = LoadResidual(a.residual, row);
  StoreResidual(Piece{}, a.residual.values, hidden, row);
  if (a.block.state_norm.data != nullptr) {
    RmsNorm(state, LoadNormWeights(a.block.state_norm.data, hidden), a.residual);
  }
  stage(embedding, a.block.embedding_norm, 0);
  stage(state, a.block.hidden_norm, hidden);
  const int width = a.out.groups * kGroupSize;
  for (int column = 2 * hidden + threadIdx.x; column < width; column += blockDim.x) {
    staged[column] = __float2bfloat16_rn(0);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
    *reinterpret_cast<uint4*>(a.out.At(row, i * 16)) = chunks[i];
  }
}

__global__ __launch_bounds__(kMaxRowThreads,
                             1) void JoinSuccessorsKernel(const __grid_constant__ JoinArguments a) {
  const int row = blockIdx.x;
  if (row >= a.target.counts->rows) return AwaitPrevious();
  const RowInfo info = a.drafts.successors[row];
  AwaitPrevious();
  WriteTurns(a.turns, row, {info.position});
  Join(a, row, info.token >= 0 ? info.token : a.target_results[~info.token].token);
}

// The draw of the proposal's last accepted row.
__device__ int LastAccepted(const JoinArguments& a, const ProposalInfo& proposal) {
  int draw = proposal.first_draw;
  for (int row = a.target.draws[draw].row; draw < proposal.first_draw + proposal.verified; ++draw) {
    if (a.target_results[draw].token != a.target.rows[++row].token) break;
  }
  return draw;
}

__global__ __launch_bounds__(kMaxRowThreads, 1) void JoinProposalsKernel(
    const __grid_constant__ ProposalArguments arguments) {
  const JoinArguments& a = arguments.join;
  const DraftTable& drafts = a.drafts;
  const int row = blockIdx.x;
  if (row >= drafts.counts[arguments.draft].rows) {
    AwaitPrevious();
    return Clear(arguments.expert_counts);
  }
  const ProposalInfo proposal = drafts.proposals[row];
  const Draw accepted = a.target.draws[LastAccepted(a, proposal)];
  RowInfo info = drafts.planned_rows[row];
  info.position = a.target.rows[accepted.row].position + 1 + arguments.draft;
  info.page = a.target.pages[proposal.page_table + info.position / kPageTokens];
  AwaitPrevious();

  Clear(arguments.expert_counts);
  const int index = arguments.draft * drafts.capacity + row;
  if (threadIdx.x == 0) {
    drafts.rows[index] = info;
    drafts.draws[index] = {.row = row,
                           .noise_key = DeriveKey(proposal.noise_stream, info.position + 1),
                           .temperature = accepted.temperature,
                           .top_k = accepted.top_k,
                           .top_p = accepted.top_p,
                           .min_p = accepted.min_p,
                           .edits = accepted.edits};
  }
  WriteTurns(a.turns, row, {info.position});
  if (arguments.draft > 0) return Join(a, row, drafts.results[index - drafts.capacity].token);
  const int hidden = a.residual.hidden;
  StoreResidual(Widen(LoadOutputs(arguments.joined, hidden, accepted.row)), a.residual.values,
                hidden, row);
}

}  // namespace

void JoinSuccessors(const JoinArguments& arguments, int rows, cudaStream_t stream) {
  Launch(JoinSuccessorsKernel,
         {dim3(rows), dim3(ThreadsForRow(arguments.residual.hidden)), StagedBytes(arguments)},
         stream, arguments);
}

void JoinProposals(const ProposalArguments& arguments, int proposals, cudaStream_t stream) {
  const JoinArguments& join = arguments.join;
  Launch(JoinProposalsKernel,
         {dim3(proposals), dim3(ThreadsForRow(join.residual.hidden)), StagedBytes(join)}, stream,
         arguments);
}

}  // namespace waybill::cuda
