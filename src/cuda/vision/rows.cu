// A block for each row, in every kernel here.
#include "cuda/launch.cuh"
#include "cuda/rows/rows.h"
#include "cuda/vision/kernels.h"
#include "cuda/warp.cuh"
#include "image/patches.h"

namespace waybill::cuda {
namespace {

constexpr int kThreads = 256;

LaunchShape ForRows(int rows) {
  return {.grid = dim3(rows), .block = dim3(kThreads), .overlaps = false};
}

// Requires an even column.
__device__ void StorePair(const RowBuffer& out, int row, int column, float low, float high) {
  *reinterpret_cast<uint32_t*>(out.At(row, 2 * column)) = PackBf16(low, high);
}

__device__ void ZeroFrom(const RowBuffer& out, int row, int first) {
  for (int column = first + 2 * threadIdx.x; column < out.groups * kGroupSize;
       column += 2 * kThreads) {
    StorePair(out, row, column, 0, 0);
  }
}

__global__ void PatchKernel(const uint8_t* rgb, int cell_columns, const RowBuffer out) {
  const int patch = blockIdx.x;
  for (int i = 2 * threadIdx.x; i < kPatchValues; i += 2 * kThreads) {
    StorePair(out, patch, i, PatchValue(rgb, cell_columns, patch, i),
              PatchValue(rgb, cell_columns, patch, i + 1));
  }
  ZeroFrom(out, patch, kPatchValues);
}

// A thread reads back only the pairs of the residual that it wrote.
__global__ void LayerNormKernel(const __grid_constant__ LayerNormArguments a) {
  const int row = blockIdx.x;
  const int width = a.rows.width;
  const auto* output = reinterpret_cast<const uint32_t*>(a.rows.Row(row));
  auto* residual = reinterpret_cast<float2*>(a.residual + Product(row, width));
  float sum = 0;
  for (int i = threadIdx.x; i < width / 2; i += kThreads) {
    float2 x = UnpackBf16(output[i]);
    if (a.effect == ToResidual::kAdds) x = {residual[i].x + x.x, residual[i].y + x.y};
    residual[i] = x;
    sum += x.x + x.y;
  }
  const float mean = BlockReduce<WarpSum>(sum) / width;
  float squares = 0;
  for (int i = threadIdx.x; i < width / 2; i += kThreads) {
    const float2 x = {residual[i].x - mean, residual[i].y - mean};
    squares += x.x * x.x + x.y * x.y;
  }
  const float factor = __frsqrt_rn(BlockReduce<WarpSum>(squares) / width + a.epsilon);

  const int joined = a.next == NextRows::kCells ? kCellPatches : 1;
  const int copies = a.next == NextRows::kTwice ? 2 : 1;
  const auto finish = [&](float x, int column) {
    return (x - mean) * factor * a.norm.weights.data[column] + a.norm.bias.data[column];
  };
  for (int i = threadIdx.x; i < width / 2; i += kThreads) {
    const float low = finish(residual[i].x, 2 * i);
    const float high = finish(residual[i].y, 2 * i + 1);
    for (int copy = 0; copy < copies; ++copy) {
      StorePair(a.out, row / joined, (row % joined + copy) * width + 2 * i, low, high);
    }
  }
  if (row % joined == 0) ZeroFrom(a.out, row / joined, joined * copies * width);
}

// The GEMM's padding is zero, which both activations keep.
__global__ void ActivateKernel(const TowerRows rows, Activation activation, const RowBuffer out) {
  const auto activate = [&](float x) {
    return activation == Activation::kQuickGelu ? __fdividef(x, 1 + __expf(-1.702f * x))
                                                : x * normcdff(x);
  };
  const auto activate_pair = [&](uint32_t pair) {
    const float2 x = UnpackBf16(pair);
    return PackBf16(activate(x.x), activate(x.y));
  };
  const auto* chunks = reinterpret_cast<const uint4*>(rows.Row(blockIdx.x));
  for (int i = threadIdx.x; i < out.groups * kGroupSize / 8; i += kThreads) {
    const uint4 x = chunks[i];
    *reinterpret_cast<uint4*>(out.At(blockIdx.x, 16 * i)) = {
        activate_pair(x.x), activate_pair(x.y), activate_pair(x.z), activate_pair(x.w)};
  }
}

__global__ void FeatureKernel(const TowerRows rows, const float* norm, float epsilon,
                              float* features) {
  const Bf16* row = rows.Row(blockIdx.x);
  float squares = 0;
  for (int i = threadIdx.x; i < rows.width; i += kThreads) {
    squares += ToFloat(row[i]) * ToFloat(row[i]);
  }
  const float factor = __frsqrt_rn(BlockReduce<WarpSum>(squares) / rows.width + epsilon);
  float* out = features + Product(blockIdx.x, PaddedWidth(rows.width));
  for (int i = threadIdx.x; i < PaddedWidth(rows.width); i += kThreads) {
    out[ResidualIndex(i)] = i < rows.width ? ToFloat(row[i]) * factor * norm[i] : 0;
  }
}

}  // namespace

void CutPatches(const uint8_t* rgb, int cell_columns, int patches, const RowBuffer& out,
                cudaStream_t stream) {
  Launch(PatchKernel, ForRows(patches), stream, rgb, cell_columns, out);
}

void NormalizeTowerRows(const LayerNormArguments& arguments, cudaStream_t stream) {
  Launch(LayerNormKernel, ForRows(arguments.rows.count), stream, arguments);
}

void ActivateTowerRows(const TowerRows& rows, Activation activation, const RowBuffer& out,
                       cudaStream_t stream) {
  Launch(ActivateKernel, ForRows(rows.count), stream, rows, activation, out);
}

void WriteFeatures(const TowerRows& rows, const float* norm, float epsilon, float* features,
                   cudaStream_t stream) {
  Launch(FeatureKernel, ForRows(rows.count), stream, rows, norm, epsilon, features);
}

}  // namespace waybill::cuda
