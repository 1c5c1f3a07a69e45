#include "cuda/launch.cuh"
#include "cuda/moe/record.cuh"
#include "cuda/moe/select.cuh"
#include "cuda/rows/residual.cuh"
#include "quant/combine_tree.h"

namespace waybill::cuda {
namespace {

// Adds the groups' products in rising order.
__device__ float SumPartialLogits(const RouteArguments& a, int row, int expert) {
  constexpr int kInFlight = 20;
  const int groups = GroupsOf(a.residual.hidden);
  const float* partial = a.partial_logits + Product(row, groups, a.padded_experts()) + expert;
  float sum = 0;
#pragma unroll 1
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
  a.routes[Product(row, a.route_stride) + index] = choice.expert;
  if (rows.stride == 0) {
    const Record record(a.records, row);
    record.experts()[index] = choice.expert;
    record.weights()[index] = choice.weight;
    if (index == 0) record.source() = a.rank;
    if (rows.counts == nullptr) return kNoPlace;
  }
  int place = choice.expert * (rows.stride > 0 ? rows.stride : 1 << kRowBits);
  if (gridDim.x == 1) {
    rows.counts[choice.expert] = 1;  // Spares a lone token the round trip.
  } else {
    place += atomicAdd(rows.counts + choice.expert, 1);
  }
  rows.places[row * a.top_k + index] = place;
  if (rows.stride > 0) rows.row_weights[place] = choice.weight;
  return place;
}

// A block for each row. Shared memory holds four words for each expert.
template <int kSize>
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
  const ExpertRows& rows = a.expert_rows;
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) {
    AwaitPrevious();
    if (rows.counts != nullptr && threadIdx.x < a.top_k) {
      rows.places[row * a.top_k + threadIdx.x] = kNoPlace;
    }
    return;
  }
  const VisionRow* vision = a.table.vision_rows;
  const int first_expert = vision != nullptr ? vision[row].expert_group * experts : 0;
  const auto weights = LoadNormWeights<kSize>(a.norm, residual.hidden);
  for (int e = threadIdx.x; e < experts; e += blockDim.x) {
    bias[e] = a.router.bias.data != nullptr ? a.router.bias.data[first_expert + e] : 0;
  }
  // Only the scores are the last kernel's, so the row is ready when they are.
  auto x = LoadResidual<kSize>(residual, row);
  AddScaled(x, residual.scale, Widen(LoadPending<kSize>(residual, row)));
  auto normalized = x;
  const float factor = RmsNorm(normalized, weights, residual);
  const auto routed = QuantizeHeldRow(normalized, rows.input);
  AwaitPrevious();

  if (a.settled != nullptr) StoreResidual(x, a.settled, residual.hidden, row);
  if (a.shared_input.values != nullptr) {
    Store(QuantizeHeldRow(normalized, a.shared_input), a.shared_input, row, threadIdx.x);
  }
  if (rows.stride == 0) Record(a.records, row).Store(routed, rows.input, threadIdx.x);
  for (int e = threadIdx.x; e < experts; e += blockDim.x) {
    scratch.scores[e] = SumPartialLogits(a, row, first_expert + e) * factor;
  }
  __syncthreads();
  if (WarpIndex() == 0) {
    Choice choice = SelectExperts(a.router, experts, a.top_k, bias, scratch);
    choice.expert += first_expert;
    if (Lane() < a.top_k) places[Lane()] = Enter(a, row, Lane(), choice);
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
          Product(4, arguments.experts(), sizeof(float))},
         stream, arguments);
}

}  // namespace waybill::cuda
