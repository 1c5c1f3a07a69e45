#include "cuda/launch.cuh"
#include "cuda/rows/piece.cuh"
#include "cuda/rows/rows.h"

namespace waybill::cuda {
namespace {

// The grid is rows by (choices, then parts of the dense row).
__global__ __launch_bounds__(kMaxRowThreads) void QuantizeHiddenKernel(
    const __grid_constant__ QuantizeHiddenArguments a) {
  const int job = blockIdx.y;
  const bool routed = job < a.top_k;
  int row = blockIdx.x < a.table.counts->rows ? static_cast<int>(blockIdx.x) : -1;
  if (routed) row = __ldcg(a.places + blockIdx.x * a.top_k + job);
  // The down projection reads nothing of the last kernel's before its own wait, so its weights can
  // load as soon as there is room.
  if (a.early) cudaTriggerProgrammaticLaunchCompletion();
  AwaitPrevious();
  if (row < 0) return;
  const HiddenRows& hidden = routed ? a.experts : a.dense;
  int first = 0;
  int end = hidden.out.groups * kGroupPieces;
  if (!routed && !hidden.out.scales_whole_rows()) {
    first = (job - a.top_k) * blockDim.x;
    end = min(end, first + blockDim.x);
  }
  QuantizeStoredRow(hidden.values + Product(row, hidden.out.groups, kGroupSize), first, end,
                    hidden.out, row);
}

}  // namespace

void QuantizeHidden(const QuantizeHiddenArguments& arguments, int rows, cudaStream_t stream) {
  const RowBuffer& dense = arguments.dense.out;
  const int groups =
      arguments.top_k > 0 ? arguments.experts.out.groups : std::min(dense.groups, 32);
  const int threads = ThreadsForRow(groups * kGroupSize);
  const int dense_parts =
      dense.scales_whole_rows() ? 1 : CeilDiv(dense.groups * kGroupPieces, threads);
  const int jobs = arguments.top_k + (arguments.dense.values != nullptr ? dense_parts : 0);
  Launch(QuantizeHiddenKernel, {dim3(rows, jobs), dim3(threads)}, stream, arguments);
}

}  // namespace waybill::cuda
