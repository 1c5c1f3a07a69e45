#include "cuda/launch.cuh"
#include "cuda/moe/record.cuh"
#include "quant/combine_tree.h"

namespace waybill::cuda {
namespace {

// A block for each record. Its warps share out the choices, and then all copy the row.
__global__ __launch_bounds__(kMaxRowThreads) void PlaceKernel(
    const __grid_constant__ Records records, const __grid_constant__ ExpertRows rows) {
  __shared__ int places[kMaxTopK];
  AwaitPrevious();
  int* own = rows.places + blockIdx.x * records.top_k;
  const int unsettled = Lane() < records.top_k ? own[Lane()] : kNoPlace;
  if (__syncthreads_and(unsettled == kNoPlace)) return;
  const Record record(records, blockIdx.x);
  const PackedPiece packed = record.Load(rows.input, threadIdx.x);
  for (int choice = WarpIndex(); choice < records.top_k; choice += blockDim.x / kWarp) {
    int place = __shfl_sync(kAllLanes, unsettled, choice);
    if (place != kNoPlace) {
      int before = 0;
      for (int m = Lane(); m < place >> kRowBits; m += kWarp) {
        before += RoundUp(rows.counts[m], kRowAlignment);
      }
      place = __reduce_add_sync(kAllLanes, before) + place % (1 << kRowBits);
      if (Lane() == 0) rows.row_weights[place] = record.weights()[choice];
    }
    if (Lane() == 0) own[choice] = places[choice] = place;
  }
  __syncthreads();
  for (int choice = 0; choice < records.top_k; ++choice) {
    if (places[choice] != kNoPlace) Store(packed, rows.input, places[choice], threadIdx.x);
  }
}

}  // namespace

void PlaceRows(const Records& records, int count, const ExpertRows& rows, cudaStream_t stream) {
  Launch(PlaceKernel, {dim3(count), dim3(ThreadsForRow(rows.input.groups * kGroupSize))}, stream,
         records, rows);
}

}  // namespace waybill::cuda
