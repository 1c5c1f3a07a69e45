#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/rows/piece.cuh"
#include "cuda/rows/rows.h"

namespace waybill::cuda {
namespace {

// The grid is rows by parts of a row, or by choices.
template <int kSize>
__global__ __launch_bounds__(kMaxRowThreads, 1) void QuantizeHiddenKernel(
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

// For many tokens: a block takes all of one's choices, so that a load is always in flight.
__global__ __launch_bounds__(kMaxRowThreads, 1) void QuantizeChoicesKernel(
    const __grid_constant__ QuantizeHiddenArguments a) {
  LetSuccessorStart();
  const int places = Lane() < a.top_k ? __ldcg(a.places + blockIdx.x * a.top_k + Lane()) : -1;
  AwaitPrevious();
  const int width = a.out.groups * kGroupSize;
  const auto load = [&](int choice) {
    const int row = __shfl_sync(kAllLanes, places, choice);
    if (row < 0 || threadIdx.x * kPieceSize >= width) return PackedPiece{};
    return LoadBf16(a.values + Product(row, width), threadIdx.x);
  };
  PackedPiece next = load(0);
#pragma unroll 1
  for (int choice = 0; choice < a.top_k; ++choice) {
    const Piece piece = Widen(next);
    next = load(choice + 1);
    const int row = __shfl_sync(kAllLanes, places, choice);
    if (row >= 0) Store(QuantizeHeldRow(piece, a.out), a.out, row, threadIdx.x);
  }
}

}  // namespace

void QuantizeHidden(const QuantizeHiddenArguments& arguments, int rows, cudaStream_t stream) {
  const bool routed = arguments.places != nullptr;
  const int width = arguments.out.groups * kGroupSize;
  if (routed && rows > 512 && PiecesOf(width) <= kMaxRowThreads) {
    return Launch(QuantizeChoicesKernel, {dim3(rows), dim3(ThreadsForRow(width))}, stream,
                  arguments);
  }
  const int part_width =
      routed || arguments.out.scales_whole_rows() ? width : std::min(width, 16 * kGroupSize);
  const dim3 grid(rows, routed ? arguments.top_k : CeilDiv(width, part_width));
  const bool small = WantsSmallPieces(grid.x * grid.y, part_width, arguments.out.scheme);
  Launch(small ? QuantizeHiddenKernel<kSmallPiece> : QuantizeHiddenKernel<kPieceSize>,
         {grid, dim3(ThreadsForRow(part_width, small ? kSmallPiece : kPieceSize))}, stream,
         arguments, part_width);
}

}  // namespace waybill::cuda
