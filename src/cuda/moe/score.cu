// The router's product, in fp32. A block takes one group of inputs, so that even one token's
// product is spread over many SMs. The norm's factor is the same for all of a row's logits, and is
// left for the kernel that adds the groups up.
#include <cuda_pipeline_primitives.h>

#include "cuda/launch.cuh"
#include "cuda/moe/routing.h"
#include "cuda/warp.cuh"

namespace waybill::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kQuads = kGroupSize / 4;
constexpr int kExpertQuads = kRouterTile / 4;
constexpr int kRowLanes = kThreads / kExpertQuads;

template <int kRowsEach>
struct Tiles {
  float4 weights[kGroupSize][kExpertQuads];
  float4 rows[kRowsEach * kRowLanes][kQuads + 1];  // Padded against bank conflicts.
};

// Four inputs of a row, with what is pending added, times the norm's weights.
__device__ float4 LoadInputs(const Residual& residual, int row, int column, float4 norm) {
  const size_t start = Product(row, PaddedWidth(residual.hidden));
  const float4 x =
      *reinterpret_cast<const float4*>(residual.values + start + ResidualIndex(column));
  const uint2 pending = residual.pending == nullptr
                            ? uint2{}
                            : *reinterpret_cast<const uint2*>(residual.pending + start + column);
  const float2 low = UnpackBf16(pending.x);
  const float2 high = UnpackBf16(pending.y);
  const float scale = residual.scale;
  return {fmaf(scale, low.x, x.x) * norm.x, fmaf(scale, low.y, x.y) * norm.y,
          fmaf(scale, high.x, x.z) * norm.z, fmaf(scale, high.y, x.w) * norm.w};
}

__device__ void Accumulate(float4& sums, float input, float4 weights) {
  sums = {fmaf(input, weights.x, sums.x), fmaf(input, weights.y, sums.y),
          fmaf(input, weights.z, sums.z), fmaf(input, weights.w, sums.w)};
}

// The grid is groups of inputs, by tiles of experts, by tiles of rows.
template <int kRowsEach>
__global__ __launch_bounds__(kThreads) void ScoreKernel(const __grid_constant__ RouteArguments a) {
  extern __shared__ float4 memory[];
  auto& tiles = *reinterpret_cast<Tiles<kRowsEach>*>(memory);
  const int group = blockIdx.x;
  const int first_expert = blockIdx.y * kRouterTile;
  const int first_row = blockIdx.z * kRowsEach * kRowLanes;
  const int rows = a.table.counts->rows - first_row;
  if (rows <= 0) return AwaitPrevious();
  const auto* weights = reinterpret_cast<const float4*>(a.router.weights.data) +
                        RouterIndex(a.experts(), first_expert, group * kGroupSize) / 4;
  for (int i = threadIdx.x; i < kGroupSize * kExpertQuads; i += kThreads) {
    __pipeline_memcpy_async(memory + i, weights + i, sizeof(float4));
  }
  __pipeline_commit();
  const int column = group * kGroupSize + Lane() * 4;
  const float4 norm = *reinterpret_cast<const float4*>(a.norm + column);
  AwaitPrevious();

  constexpr int kWarps = kThreads / kWarp;
#pragma unroll
  for (int i = 0; i < kRowsEach * kRowLanes / kWarps; ++i) {
    const int row = i * kWarps + threadIdx.x / kWarp;
    tiles.rows[row][Lane()] = LoadInputs(a.residual, first_row + min(row, rows - 1), column, norm);
  }
  __pipeline_wait_prior(0);
  __syncthreads();

  const int quad = threadIdx.x % kExpertQuads;
  const int own_row = threadIdx.x / kExpertQuads;
  if (own_row >= rows) return;
  float4 sums[kRowsEach] = {};
#pragma unroll 8
  for (int k = 0; k < kQuads; ++k) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const float4 x = tiles.rows[own_row + i * kRowLanes][k];
      Accumulate(sums[i], x.x, tiles.weights[4 * k][quad]);
      Accumulate(sums[i], x.y, tiles.weights[4 * k + 1][quad]);
      Accumulate(sums[i], x.z, tiles.weights[4 * k + 2][quad]);
      Accumulate(sums[i], x.w, tiles.weights[4 * k + 3][quad]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    const int row = own_row + i * kRowLanes;
    const size_t start = (Product(first_row + row, gridDim.x) + group) * a.padded_experts();
    if (row < rows)
      reinterpret_cast<float4*>(a.partial_logits + start + first_expert)[quad] = sums[i];
  }
}

template <int kRowsEach>
void LaunchScore(const RouteArguments& a, int rows, cudaStream_t stream) {
  const dim3 grid(GroupsOf(a.residual.hidden), a.padded_experts() / kRouterTile,
                  CeilDiv(rows, kRowsEach * kRowLanes));
  Launch(ScoreKernel<kRowsEach>, {grid, dim3(kThreads), sizeof(Tiles<kRowsEach>)}, stream, a);
}

}  // namespace

void ScoreExperts(const RouteArguments& arguments, int rows, cudaStream_t stream) {
  if (rows <= 128) return LaunchScore<1>(arguments, rows, stream);
  LaunchScore<4>(arguments, rows, stream);
}

}  // namespace waybill::cuda
