// The router's product. A block takes one group of inputs, so that even one token's product is
// spread over many SMs. The norm's factor is the same for all of a row's logits, and is left for
// the kernel that adds the groups up.
//
// Each operand is cut into two TF32 numbers, which keep 21 of its bits, and all products but that
// of the two small ones are summed in fp32.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/moe/routing.h"
#include "cuda/rows/residual.cuh"

namespace waybill::cuda {
namespace {

constexpr int kWarps = kRouterTile / 16;
constexpr int kLoads = kGroupSize / 16;  // Of four inputs, that a thread makes for a row or expert.
constexpr int kTileRows = 8;
constexpr int kOwnRows = kTileRows / kWarps;  // That a warp loads.
constexpr int kBlocksEach = 3;                // That share an SM.

// Four inputs of a row, as they are stored.
struct Stored {
  float4 x;
  uint2 pending;

  __device__ float4 Sum(float scale) const {
    const float2 low = UnpackBf16(pending.x);
    const float2 high = UnpackBf16(pending.y);
    return {fmaf(scale, low.x, x.x), fmaf(scale, low.y, x.y), fmaf(scale, high.x, x.z),
            fmaf(scale, high.y, x.w)};
  }
};

// What the tensor cores drop of x.
__device__ float Rest(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000); }

__device__ void Mma(float4& sums, float4 experts, float2 row) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(__float_as_uint(experts.x)), "r"(__float_as_uint(experts.y)),
        "r"(__float_as_uint(experts.z)), "r"(__float_as_uint(experts.w)),
        "r"(__float_as_uint(row.x)), "r"(__float_as_uint(row.y)));
}

struct Sums {
  float4 large = {}, small_expert = {}, small_row = {};

  __device__ void Add(float4 experts, float2 row) {
    Mma(large, experts, row);
    Mma(small_expert, {Rest(experts.x), Rest(experts.y), Rest(experts.z), Rest(experts.w)}, row);
    Mma(small_row, experts, {Rest(row.x), Rest(row.y)});
  }
  __device__ float Total(float float4::* part) const {
    return large.*part + (small_expert.*part + small_row.*part);
  }
};

// The grid is groups of inputs, by tiles of experts, by runs of `rows_each` rows. A warp keeps the
// weights of 16 experts in its registers.
__global__ __launch_bounds__(kWarps* kWarp,
                             kBlocksEach) void ScoreKernel(const __grid_constant__ RouteArguments a,
                                                           int rows_each) {
  __shared__ float4 inputs[kTileRows][kWarp + 4];  // Padded against bank conflicts.
  LetSuccessorStart();
  const Residual& residual = a.residual;
  const int group = blockIdx.x;
  const int warp = WarpIndex();
  const int first_expert = blockIdx.y * kRouterTile + warp * 16;
  const int end_row = min(a.table.counts->rows, (blockIdx.z + 1) * rows_each);
  const auto* stored = reinterpret_cast<const float4*>(a.router.weights.data) +
                       RouterIndex(a.padded_experts(), first_expert, group * kGroupSize) / 4;
  float4 weights[2 * kLoads];
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) weights[i] = stored[i * kWarp + Lane()];
  const int column = group * kGroupSize + Lane() * 4;
  const float4 norm = *reinterpret_cast<const float4*>(a.norm + column);
  AwaitPrevious();

  // The next tile is on its way while one is multiplied.
  Stored next[kOwnRows] = {};
  const auto fetch = [&](int tile_row) {
    const int row = tile_row + warp * kOwnRows;
    const int width = PaddedWidth(residual.hidden);
    const float* x = residual.values + Product(row, width) + ResidualIndex(column);
    const Bf16* pending = residual.pending + Product(row, width) + column;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i, x += width, pending += width) {
      if (row + i >= end_row) continue;
      next[i].x = *reinterpret_cast<const float4*>(x);
      if (residual.pending != nullptr) next[i].pending = *reinterpret_cast<const uint2*>(pending);
    }
  };
  fetch(blockIdx.z * rows_each);
  const int row_stride = gridDim.x * a.padded_experts();
#pragma unroll 1
  for (int tile_row = blockIdx.z * rows_each; tile_row < end_row; tile_row += kTileRows) {
    __syncthreads();
    float squares[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float4 x = next[i].Sum(residual.scale);
      const float four[] = {x.x, x.y, x.z, x.w};
      squares[i] = SumSquares<4>(four);
      inputs[warp * kOwnRows + i][Lane()] = {x.x * norm.x, x.y * norm.y, x.z * norm.z,
                                             x.w * norm.w};
    }
    fetch(tile_row + kTileRows);
    __syncthreads();
    Sums sums;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float4 x = inputs[Lane() / 4][i * 4 + Lane() % 4];
      const float4 upper = weights[2 * i];
      const float4 lower = weights[2 * i + 1];
      sums.Add({upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
      sums.Add({upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
    }
    const int row = tile_row + Lane() % 4 * 2;
    float* out = a.partial_logits + Product(row, row_stride) + group * a.padded_experts() +
                 first_expert + Lane() / 4;
    if (row < end_row) {
      out[0] = sums.Total(&float4::x);
      out[8] = sums.Total(&float4::z);
    }
    if (row + 1 < end_row) {
      out[row_stride] = sums.Total(&float4::y);
      out[row_stride + 8] = sums.Total(&float4::w);
    }
    if (a.partial_squares == nullptr || blockIdx.y > 0) continue;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float sum = WarpSum(squares[i]);
      const int own = tile_row + warp * kOwnRows + i;
      if (Lane() == 0 && own < end_row) a.partial_squares[own * gridDim.x + group] = sum;
    }
  }
}

}  // namespace

void ScoreExperts(const RouteArguments& arguments, int rows, int multiprocessors,
                  cudaStream_t stream) {
  dim3 grid(GroupsOf(arguments.residual.hidden), arguments.padded_experts() / kRouterTile);
  const int runs = std::max<int>(kBlocksEach * multiprocessors / (grid.x * grid.y), 1);
  const int rows_each = RoundUp(CeilDiv(rows, runs), kTileRows);
  grid.z = CeilDiv(rows, rows_each);
  Launch(ScoreKernel, {grid, dim3(kWarps * kWarp)}, stream, arguments, rows_each);
}

}  // namespace waybill::cuda
