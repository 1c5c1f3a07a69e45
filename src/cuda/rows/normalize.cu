#include <cuda_pipeline_primitives.h>

#include "cuda/launch.cuh"
#include "cuda/rows/combine.cuh"
#include "cuda/rows/residual.cuh"

namespace waybill::cuda {
namespace {

struct CombineShared {
  int places[kMaxTopK];
  SumPlan plan;
};

// The routes are several kernels old, so this can run before the wait for the experts.
__device__ void LoadRoutes(const ExpertOutputs& experts, int row, CombineShared& shared) {
  if (WarpIndex() == 0) {
    const bool present = Lane() < experts.top_k;
    int place = row;
    int expert = 0;
    if (present && experts.places != nullptr) {
      place = __ldcg(experts.places + row * experts.top_k + Lane());
      expert = __ldcg(experts.routes + Product(row, experts.route_stride) + Lane());
    }
    if (present) shared.places[Lane()] = place;
    PlanSums(present, expert, 0, experts.top_k, experts.experts, shared.plan);
  }
  __syncthreads();
}

// The experts' rows wait in shared memory, where the plan can index them.
__device__ uint4* ExpertRow(int choice, int hidden) {
  extern __shared__ uint4 expert_rows[];
  return expert_rows + choice * 2 * PiecesOf(hidden);
}

__device__ void StartLoadingExperts(const Residual& residual, const CombineShared& shared) {
  for (int choice = 0; choice < residual.pending_experts.top_k; ++choice) {
    const auto* source = reinterpret_cast<const uint4*>(
        residual.pending_experts.values +
        Product(shared.places[choice], PaddedWidth(residual.hidden)));
    for (int i = threadIdx.x; i < 2 * PiecesOf(residual.hidden); i += blockDim.x) {
      __pipeline_memcpy_async(ExpertRow(choice, residual.hidden) + i, source + i, sizeof(uint4));
    }
  }
  __pipeline_commit();
}

__device__ Piece SumExperts(const Residual& residual, const SumPlan& plan) {
  __pipeline_wait_prior(0);
  __syncthreads();
  if (!HoldsPiece(residual.hidden)) return {};
  const auto own = [&](int choice) { return ExpertRow(choice, residual.hidden) + 2 * threadIdx.x; };
  for (int i = 0; i + 1 < residual.pending_experts.top_k; ++i) {
    uint4* into = own(plan.into[i]);
    const uint4* from = own(plan.from[i]);
    into[0] = AddBf16(into[0], from[0]);
    into[1] = AddBf16(into[1], from[1]);
  }
  return Widen({{own(plan.results[0])[0], own(plan.results[0])[1]}});
}

__global__ __launch_bounds__(kMaxRowThreads) void NormalizeKernel(
    const __grid_constant__ NormalizeArguments a) {
  __shared__ CombineShared shared;
  const Residual& residual = a.residual;
  const ExpertOutputs& experts = residual.pending_experts;
  const int out_row = blockIdx.x;
  if (out_row >= (a.for_draws ? a.table.counts->draws : a.table.counts->rows)) {
    return AwaitPrevious();
  }
  const int row = a.for_draws ? a.table.draws[out_row].row : out_row;
  const Piece weights = LoadNormWeights(a.norm, residual.hidden);
  if (experts.values != nullptr) LoadRoutes(experts, row, shared);
  AwaitPrevious();

  if (experts.values != nullptr) StartLoadingExperts(residual, shared);
  Piece x = LoadResidual(residual, row);
  Piece y = Widen(LoadPending(residual, row));
  if (experts.values != nullptr) AddScaled(y, 1, SumExperts(residual, shared.plan));
  AddScaled(x, residual.scale, y);
  if (a.settled != nullptr) StoreResidual(x, a.settled, residual.hidden, row);
  if (a.norm == nullptr) return;
  RmsNorm(x, weights, residual);
  Store(QuantizeHeldRow(x, a.out), a.out, out_row, threadIdx.x);
}

}  // namespace

size_t CombineSharedBytes(int hidden, int top_k) {
  return Product(top_k, PiecesOf(hidden), kPieceSize, sizeof(Bf16));
}

void Normalize(const NormalizeArguments& arguments, int rows, cudaStream_t stream) {
  const Residual& residual = arguments.residual;
  Launch(NormalizeKernel,
         {dim3(rows), dim3(ThreadsForRow(residual.hidden)),
          CombineSharedBytes(residual.hidden, residual.pending_experts.top_k)},
         stream, arguments);
}

}  // namespace waybill::cuda
