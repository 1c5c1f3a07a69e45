#include "cuda/launch.cuh"
#include "cuda/moe/routing.h"
#include "cuda/warp.cuh"

namespace waybill::cuda {
namespace {

// A block for each row, and a warp for each of its choices.
__global__ void PlaceKernel(const __grid_constant__ RouteArguments a) {
  AwaitPrevious();
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) return;
  const ExpertRows& rows = a.expert_rows;
  const int choice = row * a.top_k + WarpIndex();
  const int expert = a.routes[Product(row, a.route_stride) + WarpIndex()];
  int place = Lane() == 0 ? rows.places[choice] : 0;
  for (int e = Lane(); e < expert; e += kWarp) place += RoundUp(rows.counts[e], kRowAlignment);
  place = __reduce_add_sync(kAllLanes, place);
  if (Lane() == 0) {
    rows.places[choice] = place;
    rows.row_weights[place] = rows.unplaced_weights[choice];
  }

  const RowBuffer& from = rows.unplaced;
  const RowBuffer& to = rows.input;
  const int bytes = to.groups * SlabsPerGroup(to.scheme.activation) * kSlabBytes;
  constexpr int kInFlight = 4;
  for (int first = Lane() * 16; first < bytes; first += kInFlight * kWarp * 16) {
    uint4 chunks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int byte = first + i * kWarp * 16;
      if (byte < bytes) chunks[i] = *reinterpret_cast<const uint4*>(from.At(row, byte));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int byte = first + i * kWarp * 16;
      if (byte < bytes) *reinterpret_cast<uint4*>(to.At(place, byte)) = chunks[i];
    }
  }
  if (to.scheme.activation == Element::kBf16) return;
  for (int group = Lane(); group < (to.scales_whole_rows() ? 1 : to.groups); group += kWarp) {
    to.scales[Product(group, to.capacity) + place] =
        from.scales[Product(group, from.capacity) + row];
  }
}

}  // namespace

void PlaceRows(const RouteArguments& arguments, int rows, cudaStream_t stream) {
  Launch(PlaceKernel, {dim3(rows), dim3(arguments.top_k * kWarp)}, stream, arguments);
}

}  // namespace waybill::cuda
