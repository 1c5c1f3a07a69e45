// The router's product. A block takes one group of inputs, so that even one token's product is
// spread over many SMs. The norm's factor is the same for all of a row's logits, and is left for
// the kernel that adds the groups up.
//
// Each operand is cut into two TF32 numbers, which keep 21 of its bits, and all products but that
// of the two small ones are summed in fp32.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/moe/routing.h"
#include "cuda/warp.cuh"

namespace waybill::cuda {
namespace {

constexpr int kWarps = kRouterTile / 16;
constexpr int kLoads = kGroupSize / 16;  // Of four inputs, that a thread makes for a row or expert.
constexpr int kTileRows = 32;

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
                             3) void ScoreKernel(const __grid_constant__ RouteArguments a,
                                                 int rows_each) {
  __shared__ float4 inputs[kTileRows][kWarp + 4];  // Padded against bank conflicts.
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

  const size_t row_stride = Product(gridDim.x, a.padded_experts());
#pragma unroll 1
  for (int first_row = blockIdx.z * rows_each; first_row < end_row; first_row += kTileRows) {
    const int rows = min(kTileRows, end_row - first_row);
    __syncthreads();
    const auto load = [&]<int kCount>() {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int row = i * kWarps + warp;
        inputs[row][Lane()] = LoadInputs(a.residual, first_row + min(row, rows - 1), column, norm);
      }
    };
    if (rows <= 8) {
      load.operator()<8 / kWarps>();
    } else {
      load.operator()<kTileRows / kWarps>();
    }
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < rows; first += 8) {
      Sums sums;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float4 x = inputs[first + Lane() / 4][i * 4 + Lane() % 4];
        const float4 upper = weights[2 * i];
        const float4 lower = weights[2 * i + 1];
        sums.Add({upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
        sums.Add({upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
      }
      const int row = first + Lane() % 4 * 2;
      float* out = a.partial_logits + (first_row + row) * row_stride + group * a.padded_experts() +
                   first_expert + Lane() / 4;
      if (row < rows) {
        out[0] = sums.Total(&float4::x);
        out[8] = sums.Total(&float4::z);
      }
      if (row + 1 < rows) {
        out[row_stride] = sums.Total(&float4::y);
        out[row_stride + 8] = sums.Total(&float4::w);
      }
    }
  }
}

}  // namespace

void ScoreExperts(const RouteArguments& arguments, int rows, cudaStream_t stream) {
  const int rows_each = std::clamp(RoundUp(rows / 16 + 1, 8) - 8, 8, 128);
  const dim3 grid(GroupsOf(arguments.residual.hidden), arguments.padded_experts() / kRouterTile,
                  CeilDiv(rows, rows_each));
  Launch(ScoreKernel, {grid, dim3(kWarps * kWarp)}, stream, arguments, rows_each);
}

}  // namespace waybill::cuda
