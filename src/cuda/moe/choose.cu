// Routing in one kernel, for rows that need not wait for a count.
#include "cuda/launch.cuh"
#include "cuda/moe/chooser.cuh"
#include "quant/combine_tree.h"

namespace waybill::cuda {
namespace {

// The token's row at an expert, whose rows have a stride.
__device__ int TakePlace(const RouteArguments& a, int row, int index, Choice choice) {
  const ExpertRows& rows = a.expert_rows;
  int place = choice.expert * rows.stride;
  if (gridDim.x == 1) {
    rows.counts[choice.expert] = 1;  // Spares a lone token the round trip.
  } else {
    place += atomicAdd(rows.counts + choice.expert, 1);
  }
  rows.places[row * a.top_k + index] = place;
  rows.row_weights[place] = choice.weight;
  return place;
}

// A block for each row.
template <int kSize>
__global__ __launch_bounds__(kMaxRowThreads,
                             1) void ChooseKernel(const __grid_constant__ RouteArguments a) {
  extern __shared__ float memory[];
  __shared__ int places[kMaxTopK];
  const ExpertRows& rows = a.expert_rows;
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) {
    AwaitPrevious();
    if (rows.stride > 0 && threadIdx.x < a.top_k) {
      rows.places[row * a.top_k + threadIdx.x] = kNoPlace;
    }
    return;
  }
  const auto weights = LoadNormWeights<kSize>(a.norm, a.residual.hidden);
  const Chooser chooser(a, row, memory, threadIdx.x, blockDim.x);
  AwaitPrevious();

  RoutedRow<kSize> input(a.residual, row);
  chooser.Gather();  // The norm's barriers publish this.
  const auto routed = input.Normalize(a, row, weights);
  if (rows.stride == 0) Record(a.records, row).Store(routed, rows.input, threadIdx.x);
  if (WarpIndex() == 0) {
    const Choice choice = chooser.Choose(input.factor);
    if (Lane() < a.top_k) {
      if (rows.stride > 0) places[Lane()] = TakePlace(a, row, Lane(), choice);
      Note(a, row, Lane(), choice);
    }
  }
  if (rows.stride == 0) return;
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < a.top_k; ++i) Store(routed, rows.input, places[i], threadIdx.x);
}

}  // namespace

void ChooseExperts(const RouteArguments& arguments, int rows, cudaStream_t stream) {
  const int hidden = arguments.residual.hidden;
  const bool small = WantsSmallPieces(rows, hidden, arguments.expert_rows.input.scheme);
  Launch(small ? ChooseKernel<kSmallPiece> : ChooseKernel<kPieceSize>,
         {dim3(rows), dim3(ThreadsForRow(hidden, small ? kSmallPiece : kPieceSize)),
          Chooser::SharedBytes(arguments)},
         stream, arguments);
}

}  // namespace waybill::cuda
