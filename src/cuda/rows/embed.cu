#include "cuda/launch.cuh"
#include "cuda/rows/residual.cuh"

namespace waybill::cuda {
namespace {

__global__ __launch_bounds__(kMaxRowThreads) void EmbedKernel(
    const __grid_constant__ EmbedArguments a) {
  AwaitPrevious();  // The table's upload.
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < a.expert_count_size;
       i += gridDim.x * blockDim.x) {
    a.expert_counts[i] = 0;
  }
  const int row = blockIdx.x;
  if (row >= a.table.counts->rows) return;
  const RowInfo info = a.table.rows[row];
  const int hidden = a.embedding.shape.inputs;
  if (HoldsPiece(hidden)) {
    const auto chunk = [&](int half) {
      const int input = threadIdx.x * kPieceSize + half * 8;
      return *reinterpret_cast<const uint4*>(a.embedding.data +
                                             CodeOffset(a.embedding.shape, info.token, input));
    };
    Piece x = Widen({{chunk(0), chunk(1)}});
#pragma unroll
    for (float& value : x.values) value *= a.scale;
    StoreResidual(x, a.residual, hidden, row);
  }
  for (int pair = threadIdx.x; pair < a.rope_pairs; pair += blockDim.x) {
    float sine, cosine;
    sincosf(static_cast<float>(info.position) * a.rope_frequencies[pair], &sine, &cosine);
    a.turns[row * a.rope_pairs + pair] = {cosine * a.rope_magnitude, sine * a.rope_magnitude};
  }
}

}  // namespace

void Embed(const EmbedArguments& arguments, int rows, cudaStream_t stream) {
  Launch(EmbedKernel, {dim3(rows), dim3(ThreadsForRow(arguments.embedding.shape.inputs))}, stream,
         arguments);
}

}  // namespace waybill::cuda
