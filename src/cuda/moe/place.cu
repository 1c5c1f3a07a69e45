#include "cuda/launch.cuh"
#include "cuda/moe/place.cuh"

namespace waybill::cuda {
namespace {

// A block for each record.
__global__ __launch_bounds__(kMaxRowThreads,
                             1) void PlaceKernel(const __grid_constant__ Records records,
                                                 const __grid_constant__ ExpertRows rows) {
  AwaitPrevious();
  const Placer placer(records, rows, blockIdx.x);
  if (placer.Settle()) placer.Copy(Record(records, blockIdx.x).Load(rows.input, threadIdx.x));
}

}  // namespace

void PlaceRows(const Records& records, int count, const ExpertRows& rows, cudaStream_t stream) {
  Launch(PlaceKernel, {dim3(count), dim3(ThreadsForRow(rows.input.groups * kGroupSize))}, stream,
         records, rows);
}

}  // namespace waybill::cuda
