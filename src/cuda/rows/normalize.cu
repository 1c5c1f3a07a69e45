#include <cuda_pipeline_primitives.h>

#include <algorithm>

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
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * PiecesOf(residual.hidden); i += blockDim.x) {
#pragma unroll 2
    for (int choice = 0; choice < residual.pending_experts.top_k; ++choice) {
      const auto* source = reinterpret_cast<const uint4*>(
          residual.pending_experts.values +
          Product(shared.places[choice], PaddedWidth(residual.hidden)));
      __pipeline_memcpy_async(ExpertRow(choice, residual.hidden) + i, source + i, sizeof(uint4));
    }
  }
  __pipeline_commit();
}

template <int kSize>
__device__ PieceOf<kSize> SumExperts(const Residual& residual, const SumPlan& plan) {
  struct alignas(kSize == kPieceSize ? 16 : 8) Words {
    uint32_t words[kSize / 2];
  };
  __pipeline_wait_prior(0);
  __syncthreads();
  if (!HoldsPiece<kSize>(residual.hidden)) return {};
  const auto own = [&](int choice) -> Words& {
    return reinterpret_cast<Words*>(ExpertRow(choice, residual.hidden))[threadIdx.x];
  };
#pragma unroll 1
  for (int i = 0; i + 1 < residual.pending_experts.top_k; ++i) {
    Words& into = own(plan.into[i]);
    into = AddBf16(into, own(plan.from[i]));
  }
  PackedPieceOf<kSize> sum;
  reinterpret_cast<Words&>(sum.words) = own(plan.results[0]);
  return Widen(sum);
}

template <int kSize>
__global__ __launch_bounds__(kMaxRowThreads,
                             1) void NormalizeKernel(const __grid_constant__ NormalizeArguments a) {
  __shared__ CombineShared shared;
  LetSuccessorStart();
  const Residual& residual = a.residual;
  const ExpertOutputs& experts = residual.pending_experts;
  const int out_row = blockIdx.x;
  if (out_row >= (a.for_draws ? a.table.counts->draws : a.table.counts->rows)) {
    return AwaitPrevious();
  }
  const int row = a.for_draws ? a.table.draws[out_row].row : out_row;
  const auto weights = LoadNormWeights<kSize>(a.norm, residual.hidden);
  if (experts.values != nullptr) LoadRoutes(experts, row, shared);
  AwaitPrevious();

  if (experts.values != nullptr) StartLoadingExperts(residual, shared);
  auto x = LoadResidual<kSize>(residual, row);
  const auto pending = LoadOutputs<kSize>(residual.pending, residual.hidden, row);
  const auto of_shared = LoadOutputs<kSize>(experts.shared, residual.hidden, row);
  AddScaled(x, residual.scale, Widen(pending));
  if (experts.values != nullptr) {
    auto y = Widen(of_shared);
    AddScaled(y, 1, SumExperts<kSize>(residual, shared.plan));
    AddScaled(x, residual.scale, y);
  }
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
  const bool small = WantsSmallPieces(rows, residual.hidden, arguments.out.scheme);
  size_t shared_bytes = CombineSharedBytes(residual.hidden, residual.pending_experts.top_k);
  // These blocks start early, and would crowd onto the first SMs that the experts leave.
  if (shared_bytes > 0 && rows > 64 && rows <= 256) {
    shared_bytes = std::max(shared_bytes, kMaxSharedBytes / (rows > 128 ? 3 : 2) + 1024);
  }
  Launch(small ? NormalizeKernel<kSmallPiece> : NormalizeKernel<kPieceSize>,
         {dim3(rows), dim3(ThreadsForRow(residual.hidden, small ? kSmallPiece : kPieceSize)),
          shared_bytes},
         stream, arguments);
}

}  // namespace waybill::cuda
