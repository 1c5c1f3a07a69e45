#include "cuda/launch.cuh"
#include "cuda/moe/routing.h"
#include "cuda/warp.cuh"

namespace waybill::cuda {
namespace {

constexpr int kThreads = 256;

// A thread for each choice.
__global__ void SplitKernel(const __grid_constant__ ExpertRows rows, int choices, int text_matrices,
                            const GroupPlaces out) {
  AwaitPrevious();
  int before = 0;
  for (int m = Lane(); m < text_matrices; m += kWarp) {
    before += rows.stride > 0 ? rows.stride : RoundUp(__ldcg(rows.counts + m), kRowAlignment);
  }
  const int first_image_row = __reduce_add_sync(kAllLanes, before);
  const int choice = blockIdx.x * kThreads + threadIdx.x;
  if (choice == 0) *out.first_image_row = first_image_row;
  if (choice >= choices) return;
  const int place = __ldcg(rows.places + choice);
  out.text[choice] = place < first_image_row ? place : kNoPlace;
  out.image[choice] = place < first_image_row ? kNoPlace : place;
}

}  // namespace

void SplitPlaces(const ExpertRows& rows, int choices, int text_matrices, const GroupPlaces& out,
                 cudaStream_t stream) {
  Launch(SplitKernel, {dim3(CeilDiv(choices, kThreads)), dim3(kThreads)}, stream, rows, choices,
         text_matrices, out);
}

}  // namespace waybill::cuda
