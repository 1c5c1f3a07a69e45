#include "cuda/launch.cuh"
#include "cuda/moe/routing.h"
#include "cuda/moe/select.cuh"
#include "cuda/rows/residual.cuh"
#include "quant/combine_tree.h"

namespace waybill::cuda {
namespace {

// Adds the groups' products in rising order.
__device__ float SumPartialLogits(const RouteArguments& a, int row, int expert) {
  constexpr int kInFlight = 16;
  const int groups = GroupsOf(a.residual.hidden);
  const float* partial = a.partial_logits + Product(row, groups, a.padded_experts()) + expert;
  float sum = 0;
  for (int first = 0; first < groups; first += kInFlight) {
    float terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      terms[i] = first + i < groups ? partial[(first + i) * a.padded_experts()] : 0;
    }
#pragma unroll
    for (const float term : terms) sum += term;
  }
  return sum;
}

// Records one choice, and returns the token's place among that expert's rows.
__device__ int Enter(const RouteArguments& a, int row, int index, Choice choice) {
  const ExpertRows& rows = a.expert_rows;
  const int place = choice.expert * rows.stride + atomicAdd(rows.counts + choice.expert, 1);
  a.routes[Product(row, a.route_stride) + index] = choice.expert;
  rows.places[row * a.top_k + index] = place;
  (rows.stride > 0 ? rows.row_weights[place] : rows.unplaced_weights[row * a.top_k + index]) =
      choice.weight;
  return place;
}

// A block for each row. Shared memory holds four words for each expert.
__global__ __launch_bounds__(kMaxRowThreads) void ChooseKernel(
    const __grid_constant__ RouteArguments a) {
  extern __shared__ float memory[];
  __shared__ int places[kMaxTopK];
  const int experts = a.experts();
  float* bias = memory;
  const SelectionScratch scratch = {memory + experts,
                                    reinterpret_cast<uint32_t*>(memory + 2 * experts),
                                    reinterpret_cast<uint32_t*>(memory + 3 * experts)};
  const Residual& residual = a.residual;
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) return AwaitPrevious();
  const Piece weights = LoadNormWeights(a.norm, residual.hidden);
  for (int e = threadIdx.x; e < experts; e += blockDim.x) {
    bias[e] = a.router.bias.data != nullptr ? a.router.bias.data[e] : 0;
  }
  AwaitPrevious();

  Piece x = LoadResidual(residual, row);
  const PackedPiece pending = LoadPending(residual, row);
  for (int e = threadIdx.x; e < experts; e += blockDim.x)
    scratch.scores[e] = SumPartialLogits(a, row, e);
  AddScaled(x, residual.scale, Widen(pending));
  StoreResidual(x, residual.values, residual.hidden, row);
  const float factor = RmsNorm(x, weights, residual);
  if (WarpIndex() == 0) {
    for (int e = Lane(); e < experts; e += kWarp) scratch.scores[e] *= factor;
    const Choice choice = SelectExperts(a.router, experts, a.top_k, bias, scratch);
    if (Lane() < a.top_k) places[Lane()] = Enter(a, row, Lane(), choice);
  }
  if (a.shared_input.values != nullptr) {
    Store(QuantizeHeldRow(x, a.shared_input), a.shared_input, row, threadIdx.x);
  }
  const ExpertRows& rows = a.expert_rows;
  const PackedPiece packed = QuantizeHeldRow(x, rows.input);
  if (rows.stride == 0) return Store(packed, rows.unplaced, row, threadIdx.x);
  __syncthreads();
  for (int i = 0; i < a.top_k; ++i) Store(packed, rows.input, places[i], threadIdx.x);
}

}  // namespace

void ChooseExperts(const RouteArguments& arguments, int rows, cudaStream_t stream) {
  Launch(ChooseKernel,
         {dim3(rows), dim3(ThreadsForRow(arguments.residual.hidden)),
          Product(4, arguments.experts(), sizeof(float))},
         stream, arguments);
}

}  // namespace waybill::cuda
