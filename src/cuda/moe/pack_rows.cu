// Routing for many rows, whose places are known only when all are counted.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/moe/chooser.cuh"
#include "cuda/moe/place.cuh"

namespace waybill::cuda {
namespace {

constexpr int kMaxCountingWarps = 16;

// The sum of a row's squares, by the same tree as in RmsNorm(). By a whole warp.
__device__ float SumPartialSquares(const RouteArguments& a, int row) {
  const int groups = GroupsOf(a.residual.hidden);
  const auto of_group = [&](int i) {
    const int group = 4 * Lane() + i;
    return group < groups ? a.partial_squares[row * groups + group] : 0;
  };
  return WarpSum((of_group(0) + of_group(1)) + (of_group(2) + of_group(3)));
}

// A warp for each row, which it never reads. A block counts its choices first, since atomics on so
// few addresses would take longer than all else.
__global__ __launch_bounds__(kMaxCountingWarps* kWarp,
                             2) void CountKernel(const __grid_constant__ RouteArguments a,
                                                 int rows) {
  extern __shared__ float choosers[];
  const int warps = blockDim.x / kWarp;
  const int matrices = a.router.weights.shape.outputs();
  int* counts = reinterpret_cast<int*>(choosers + warps * 4 * a.experts());
  for (int m = threadIdx.x; m < matrices; m += blockDim.x) counts[m] = 0;
  const int row = blockIdx.x * warps + WarpIndex();
  const bool present = row < a.table.counts->rows;
  __syncthreads();
  AwaitPrevious();
  Choice choice = {};
  int turn = 0;
  if (present) {
    const Chooser chooser(a, row, choosers + WarpIndex() * 4 * a.experts(), Lane(), kWarp);
    const float squares = SumPartialSquares(a, row);
    chooser.Gather();
    __syncwarp();
    choice = chooser.Choose(RmsFactor(squares, a.residual));
    if (Lane() < a.top_k) {
      turn = atomicAdd(counts + choice.expert, 1);
      Note(a, row, Lane(), choice);
    }
  }
  __syncthreads();
  for (int m = threadIdx.x; m < matrices; m += blockDim.x) {
    if (counts[m] > 0) counts[m] = atomicAdd(a.expert_rows.counts + m, counts[m]);
  }
  __syncthreads();
  if (row < rows && Lane() < a.top_k) {
    a.expert_rows.places[row * a.top_k + Lane()] =
        present ? choice.expert << kRowBits | (counts[choice.expert] + turn) : kNoPlace;
  }
}

// A block for each row.
__global__ __launch_bounds__(kMaxRowThreads,
                             1) void PackKernel(const __grid_constant__ RouteArguments a) {
  AwaitPrevious();
  const int row = blockIdx.x;
  const Placer placer(a.records, a.expert_rows, row);
  RoutedRow<kPieceSize> input(a.residual, row);
  if (!placer.Settle()) return;
  placer.Copy(input.Normalize(a, row, LoadNormWeights(a.norm, a.residual.hidden)));
}

}  // namespace

void ChooseAndPack(const RouteArguments& arguments, int rows, cudaStream_t stream) {
  const size_t each = Chooser::SharedBytes(arguments);
  const int warps = std::clamp<int>(kMaxSharedBytes / 3 / each, 1, kMaxCountingWarps);
  const size_t counts = Product(arguments.router.weights.shape.outputs(), sizeof(int));
  Launch(CountKernel, {dim3(CeilDiv(rows, warps)), dim3(warps * kWarp), warps * each + counts},
         stream, arguments, rows);
  Launch(PackKernel, {dim3(rows), dim3(ThreadsForRow(arguments.residual.hidden))}, stream,
         arguments);
}

}  // namespace waybill::cuda
