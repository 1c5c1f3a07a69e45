#include "cuda/attention/attention.h"
#include "cuda/attention/fold.cuh"
#include "cuda/launch.cuh"
#include "cuda/rows/piece.cuh"

namespace waybill::cuda {
namespace {

// kCount adjacent outputs of one head of a split row, in bf16.
template <int kCount>
__device__ PackedPieceOf<kCount> FoldSegments(const AttentionArguments& a, const RowInfo& info,
                                              int column) {
  struct alignas(4 * kCount) Run {
    float values[kCount];
  };
  constexpr int kInFlight = 9;
  const Heads& heads = a.heads;
  const int partials = max(info.position / kSegmentTokens - info.first_segment, 0) + 1;
  const float2* own_totals =
      a.partial_totals + Product(info.first_partial, heads.count) + column / heads.dim;
  const float* own_outputs =
      a.partial_outputs + Product(info.first_partial, heads.width()) + column;
  SoftmaxTotal total;
  Run folded = {};
#pragma unroll 1
  for (int first = 0; first < partials; first += kInFlight) {
    float2 totals[kInFlight];
    Run outputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int partial = min(first + i, partials - 1);
      totals[i] = own_totals[partial * heads.count];
      outputs[i] = *reinterpret_cast<const Run*>(own_outputs + partial * heads.width());
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // Repeats fold in as zero. After a branch, each load would wait for the one before.
      const Fold fold = total.Add(first + i < partials ? totals[i].x : -INFINITY, totals[i].y);
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        folded.values[n] = fold(folded.values[n], outputs[i].values[n]);
    }
  }
  PackedPieceOf<kCount> packed = {};
#pragma unroll
  for (int n = 0; n < kCount / 2; ++n) {
    packed.words[n] =
        PackBf16(total.Normalize(folded.values[2 * n]), total.Normalize(folded.values[2 * n + 1]));
  }
  return packed;
}

// For rows that are likely to be split: a warp for each group, so that many loads are in flight.
// The grid is rows by runs of groups.
__global__ __launch_bounds__(4 * kWarp, 1) void FinishGroupsKernel(
    const __grid_constant__ AttentionArguments a) {
  LetSuccessorStart();
  const int row = blockIdx.x;
  const int piece = blockIdx.y * blockDim.x + threadIdx.x;
  if (row >= a.table.counts->rows) return Leave();
  const RowInfo info = a.table.rows[row];
  if (info.first_partial < 0 && a.finishes_whole_rows()) return Leave();
  AwaitPrevious();
  PackedPieceOf<kSmallPiece> outputs = {};
  if (piece * kSmallPiece < a.heads.width()) {
    outputs =
        info.first_partial >= 0
            ? FoldSegments<kSmallPiece>(a, info, piece * kSmallPiece)
            : LoadBf16<kSmallPiece>(a.outputs + Product(row, a.out.groups, kGroupSize), piece);
  }
  Store(QuantizeHeldRow(Widen(outputs), a.out), a.out, row, piece);
}

// A block for each row.
__global__ __launch_bounds__(kMaxRowThreads,
                             1) void FinishRowKernel(const __grid_constant__ AttentionArguments a) {
  LetSuccessorStart();
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) return Leave();
  const RowInfo info = a.table.rows[row];
  if (info.first_partial < 0 && a.finishes_whole_rows()) return Leave();
  AwaitPrevious();
  Bf16* outputs = a.outputs + Product(row, a.out.groups, kGroupSize);
  if (info.first_partial >= 0) {
    for (int column = 2 * threadIdx.x; column < a.heads.width(); column += 2 * blockDim.x) {
      *reinterpret_cast<uint32_t*>(outputs + column) = FoldSegments<2>(a, info, column).words[0];
    }
    __syncthreads();
  }
  QuantizeStoredRow(outputs, 0, a.out.groups * kGroupSize, a.out, row);
}

}  // namespace

void FinishHeads(const AttentionArguments& arguments, int rows, cudaStream_t stream) {
  const RowBuffer& out = arguments.out;
  const bool few = rows <= 512;
  if (few && !out.scales_whole_rows() && out.scheme.rotation <= kGroupSize &&
      arguments.heads.dim % kSmallPiece == 0) {
    return Launch(FinishGroupsKernel, {dim3(rows, CeilDiv(out.groups, 4)), dim3(4 * kWarp)}, stream,
                  arguments);
  }
  const int threads = ThreadsForRow(out.groups * kGroupSize, few ? 2 : kPieceSize);
  Launch(FinishRowKernel, {dim3(rows), dim3(threads)}, stream, arguments);
}

}  // namespace waybill::cuda
