#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/rows/piece.cuh"
#include "cuda/rows/rows.h"

namespace waybill::cuda {
namespace {

// The grid is rows by parts of a row, or by choices.
template <int kSize>
__global__ __launch_bounds__(kMaxRowThreads) void QuantizeHiddenKernel(
    const __grid_constant__ QuantizeHiddenArguments a, int part_width) {
  LetSuccessorStart();  // The down projection reads only weights, and counts that are older still.
  const bool routed = a.places != nullptr;
  int row = routed ? __ldcg(a.places + blockIdx.x * a.top_k + blockIdx.y) : blockIdx.x;
  if (!routed && row >= a.table.counts->rows) row = -1;
  AwaitPrevious();
  if (row < 0) return;
  const int width = a.out.groups * kGroupSize;
  const int first = routed ? 0 : blockIdx.y * part_width;
  QuantizeStoredRow<kSize>(a.values + Product(row, width), first, min(width, first + part_width),
                           a.out, row);
}

}  // namespace

void QuantizeHidden(const QuantizeHiddenArguments& arguments, int rows, cudaStream_t stream) {
  const bool routed = arguments.places != nullptr;
  const int width = arguments.out.groups * kGroupSize;
  const int part_width =
      routed || arguments.out.scales_whole_rows() ? width : std::min(width, 16 * kGroupSize);
  const dim3 grid(rows, routed ? arguments.top_k : CeilDiv(width, part_width));
  const bool small = WantsSmallPieces(grid.x * grid.y, part_width, arguments.out.scheme);
  Launch(small ? QuantizeHiddenKernel<kSmallPiece> : QuantizeHiddenKernel<kPieceSize>,
         {grid, dim3(ThreadsForRow(part_width, small ? kSmallPiece : kPieceSize))}, stream,
         arguments, part_width);
}

}  // namespace waybill::cuda
