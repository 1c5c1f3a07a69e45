#include "cuda/attention/attention.h"
#include "cuda/attention/fold.cuh"
#include "cuda/launch.cuh"
#include "cuda/rows/piece.cuh"

namespace waybill::cuda {
namespace {

// Two adjacent outputs of a split row.
__device__ uint32_t FoldSegments(const AttentionArguments& a, const RowInfo& info, int column) {
  constexpr int kInFlight = 9;
  const Heads& heads = a.heads;
  const int segments = max(info.position / kSegmentTokens - info.first_segment, 0) + 1;
  SoftmaxTotal total;
  float2 folded = {0, 0};
  for (int first = 0; first < segments; first += kInFlight) {
    float2 totals[kInFlight];
    float2 outputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const size_t partial = info.first_partial + min(first + i, segments - 1);
      totals[i] = a.partial_totals[partial * heads.count + column / heads.dim];
      outputs[i] =
          *reinterpret_cast<const float2*>(a.partial_outputs + partial * heads.width() + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= segments) break;
      const Fold fold = total.Add(totals[i].x, totals[i].y);
      folded = {fold(folded.x, outputs[i].x), fold(folded.y, outputs[i].y)};
    }
  }
  return PackBf16(total.Normalize(folded.x), total.Normalize(folded.y));
}

// The grid is rows by parts of `groups` groups.
__global__ __launch_bounds__(kMaxRowThreads) void FinishKernel(
    const __grid_constant__ AttentionArguments a, int groups) {
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) return AwaitPrevious();
  const RowInfo info = a.table.rows[row];
  AwaitPrevious();
  const int first = blockIdx.y * groups * kGroupSize;
  const int end = min(first + groups * kGroupSize, a.out.groups * kGroupSize);
  Bf16* outputs = a.outputs + Product(row, a.out.groups, kGroupSize);
  if (info.first_partial >= 0) {
    for (int column = first + 2 * threadIdx.x; column < min(end, a.heads.width());
         column += 2 * blockDim.x) {
      *reinterpret_cast<uint32_t*>(outputs + column) = FoldSegments(a, info, column);
    }
    __syncthreads();
  }
  QuantizeStoredRow(outputs, first / kPieceSize, end / kPieceSize, a.out, row);
}

}  // namespace

void FinishHeads(const AttentionArguments& arguments, int rows, cudaStream_t stream) {
  // Few rows are likely to be split, and folding wants a thread for each pair of outputs.
  const bool few = rows <= 32;
  const RowBuffer& out = arguments.out;
  const int groups = few && !out.scales_whole_rows() ? std::min(out.groups, 2) : out.groups;
  const int threads = ThreadsForRow(groups * kGroupSize * (few ? kPieceSize / 2 : 1));
  Launch(FinishKernel, {dim3(rows, CeilDiv(out.groups, groups)), dim3(threads)}, stream, arguments,
         groups);
}

}  // namespace waybill::cuda
