#include "cuda/launch.cuh"
#include "cuda/rows/embed.cuh"

namespace waybill::cuda {
namespace {

__global__ __launch_bounds__(kMaxRowThreads,
                             1) void EmbedKernel(const __grid_constant__ EmbedArguments a) {
  AwaitPrevious();  // The table's upload.
  Clear(a.expert_counts);
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) return;
  const RowInfo info = a.table.rows[row];
  Piece x = LoadEmbedding(a.embedding, info.token);
#pragma unroll
  for (float& value : x.values) value *= a.scale;
  const VisionRow vision =
      a.table.vision_rows != nullptr ? a.table.vision_rows[row] : VisionRow{{info.position}};
  if (!vision.supplied) StoreResidual(x, a.residual, a.embedding.shape.inputs, row);
  WriteTurns(a.turns, row, vision.position, a.spatial_pairs);
}

}  // namespace

void Embed(const EmbedArguments& arguments, int rows, cudaStream_t stream) {
  Launch(EmbedKernel, {dim3(rows), dim3(ThreadsForRow(arguments.embedding.shape.inputs))}, stream,
         arguments);
}

}  // namespace waybill::cuda
