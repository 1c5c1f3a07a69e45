#include "cuda/check.h"
#include "cuda/layout.h"
#include "cuda/warp.cuh"
#include "cuda/weights/pack.h"
#include "quant/rounding.h"

namespace waybill::cuda {
namespace {

constexpr int kWarps = 8;

// A warp holds one group of one row, four consecutive weights to a lane.
struct Quad {
  float values[4];
};

// `row` counts from the source's first. Beyond the source, values are zero.
__device__ float Read(const PackSource& source, int row, int column) {
  if (row >= source.rows || column >= source.columns) return 0;
  const float value =
      source.data != nullptr
          ? LoadAsFloat(source.dtype, source.data, Product(row, source.columns) + column)
          : source.random.At(Product(source.first_row + row, source.columns) + column);
  if (!IsFinite(value)) *source.not_finite = 1;
  return value;
}

__device__ int OwnColumn() { return blockIdx.y * kGroupSize + Lane() * 4; }

// The warp's share of a rotation of kSize inputs, at `column`.
template <int kSize>
__device__ Quad LoadRotated(const PackSource& source, int row, int column) {
  Quad quad;
  if constexpr (kSize > kGroupSize) {
    constexpr int kStride = kSize / 2;
    quad = LoadRotated<kStride>(source, row, column);
    const Quad partner = LoadRotated<kStride>(source, row, column ^ kStride);
    const float sign = (column & kStride) != 0 ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.values[i] = fmaf(quad.values[i], sign, partner.values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.values[i] = Read(source, row, column + i);
    if constexpr (kSize > 0) Rotate(quad.values, kSize);
  }
  return quad;
}

__device__ Quad LoadQuad(const PackSource& source, int row, int rotation) {
  if (rotation == 0) return LoadRotated<0>(source, row, OwnColumn());
  Quad quad = rotation == kGroupSize ? LoadRotated<kGroupSize>(source, row, OwnColumn())
              : rotation == 256      ? LoadRotated<256>(source, row, OwnColumn())
                                     : LoadRotated<512>(source, row, OwnColumn());
  const float inverse = 1.0f / static_cast<float>(rotation);
#pragma unroll
  for (float& value : quad.values) value *= inverse;
  return quad;
}

__device__ float Peak(const Quad& quad) {
  float peak = 0;
#pragma unroll
  for (const float value : quad.values) peak = fmaxf(peak, fabsf(value));
  return WarpPeak(peak);
}

// Which of `peaks` the group blockIdx.y of a row is scaled by.
__device__ size_t SpanIndex(Span span, int row) {
  if (span == Span::kRow) return row;
  return Product(span == Span::kBlock ? row / kGroupSize : row, gridDim.y) + blockIdx.y;
}

// The grid is runs of 8 rows, by groups.
__global__ void FindPeaks(const PackSource source, const Scheme scheme, float* peaks) {
  const int row = blockIdx.x * kWarps + WarpIndex();
  if (row >= source.rows) return;
  const float peak = Peak(LoadQuad(source, row, scheme.rotation));
  if (Lane() == 0) {
    atomicMax(reinterpret_cast<unsigned*>(peaks) + SpanIndex(scheme.weight_span, row),
              __float_as_uint(peak));
  }
}

__device__ float FirstSignedPeak(const Quad& quad) {
  float own = 0;
#pragma unroll
  for (const float value : quad.values) own = fabsf(value) > fabsf(own) ? value : own;
  const unsigned holders = __ballot_sync(kAllLanes, fabsf(own) == WarpPeak(fabsf(own)));
  return __shfl_sync(kAllLanes, own, __ffs(holders) - 1);
}

struct Codes {
  uint32_t bytes;  // One for each of the lane's weights.
  float scale;
};

__device__ Codes QuantizeInt4(const Quad& quad, Element activation) {
  const float peak = FirstSignedPeak(quad);
  if (fabsf(peak) < kWeightFloor) return {ToNibble(0, activation) * 0x01010101};
  int grid[4];
  uint32_t grid_squared = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    grid[i] = RoundToInt(quad.values[i] * int4::GridMultiplier(peak));
    grid_squared += grid[i] * grid[i];
  }
  float best_fit = -1;
  int best_dot = 0;
  uint32_t best_bytes = 0;
#pragma unroll
  for (const float level : int4::PeakLevels()) {
    int dot = 0;
    int codes_squared = 0;
    uint32_t bytes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int code = int4::Code(grid[i], level);
      dot += grid[i] * code;
      codes_squared += code * code;
      bytes |= ToNibble(code, activation) << 8 * i;
    }
    dot = __reduce_add_sync(kAllLanes, dot);
    const float fit = int4::Fit(dot, __reduce_add_sync(kAllLanes, codes_squared));
    if (fit <= best_fit) continue;
    best_fit = fit;
    best_dot = dot;
    best_bytes = bytes;
  }
  return {best_bytes, int4::Scale(__reduce_add_sync(kAllLanes, grid_squared), best_dot, peak)};
}

// Of a source that is quantized already.
__device__ Codes LoadCodes(const PackSource& source, int row, const Scheme& scheme) {
  Codes codes = {};
  if (row < source.rows) {
    const size_t group = Product(row, gridDim.y) + blockIdx.y;
    codes = {static_cast<const uint32_t*>(source.data)[group * kWarp + Lane()],
             source.scales[group]};
  }
  const bool has_nan =
      scheme.weight == Element::kE4m3 && __vcmpeq4(codes.bytes & 0x7f7f7f7f, 0x7f7f7f7f) != 0;
  if (has_nan || !IsFinite(codes.scale)) *source.not_finite = 1;
  if (scheme.weight != Element::kInt4) return codes;
  uint32_t nibbles = 0;
  for (int i = 0; i < 4; ++i) {
    nibbles |= ToNibble(static_cast<int8_t>(codes.bytes >> 8 * i), scheme.activation) << 8 * i;
  }
  return {nibbles, codes.scale};
}

struct Target {
  MatrixShape shape;
  int part;
  std::byte* matrix;

  __device__ std::byte* CodeAt(int output, int i) const {
    return matrix + CodeOffset(shape, PackedRow(shape, part, output), OwnColumn() + i);
  }
  __device__ void PutCodes(int output, uint32_t bytes) const {
    if (!WidensWeights(shape.scheme)) {
      *reinterpret_cast<uint32_t*>(CodeAt(output, 0)) = bytes;
      return;
    }
    for (int i = 0; i < 4; ++i) *CodeAt(output, i) = static_cast<std::byte>(bytes >> 8 * i);
  }
  __device__ void PutScale(int output, float scale) const {
    const size_t offset = ScaleOffset(shape, PackedRow(shape, part, output), blockIdx.y);
    if (Lane() == 0) *reinterpret_cast<float*>(matrix + offset) = scale;
  }
};

// Rows r and r + 8 share their bytes, so a warp takes both. The grid is runs of 16 rows, by groups.
__global__ void PackInt4(const PackSource source, const Target target) {
  const int row = blockIdx.x * 2 * kWarps + WarpIndex();
  const Scheme& scheme = target.shape.scheme;
  const auto codes_of = [&](int own) {
    if (source.scales != nullptr) return LoadCodes(source, own, scheme);
    return QuantizeInt4(LoadQuad(source, own, scheme.rotation), scheme.activation);
  };
  const Codes low = codes_of(row);
  const Codes high = codes_of(row + 8);
  target.PutCodes(source.first_row + row, low.bytes | high.bytes << 4);
  target.PutScale(source.first_row + row, low.scale);
  target.PutScale(source.first_row + row + 8, high.scale);
}

// The grid is runs of 8 rows, by groups.
__global__ void PackRows(const PackSource source, const Target target, const float* peaks) {
  const int row = blockIdx.x * kWarps + WarpIndex();
  if (row >= source.rows) return;
  const MatrixShape& shape = target.shape;
  const int output = source.first_row + row;
  if (source.scales != nullptr) {
    const Codes codes = LoadCodes(source, row, shape.scheme);
    target.PutCodes(output, codes.bytes);
    return target.PutScale(output, codes.scale);
  }
  const bool router = shape.role == MatrixRole::kRouter;
  const Quad quad = LoadQuad(source, row, router ? 0 : shape.scheme.rotation);
  const float* w = quad.values;
  if (router) {
    auto* out = reinterpret_cast<float*>(target.matrix);
    for (int i = 0; i < 4; ++i)
      out[RouterIndex(shape.outputs(), PackedRow(shape, target.part, output), OwnColumn() + i)] =
          w[i];
  } else if (shape.scheme.weight == Element::kBf16) {
    *reinterpret_cast<uint2*>(target.CodeAt(output, 0)) = {PackBf16(w[0], w[1]),
                                                           PackBf16(w[2], w[3])};
  } else {
    const float peak = peaks[SpanIndex(shape.scheme.weight_span, row)];
    const Scaling scaling = ScalingFor(shape.scheme.weight, peak, kWeightFloor);
    target.PutCodes(output, PackCodes(shape.scheme.weight, w, scaling.multiplier));
    target.PutScale(output, scaling.scale);
  }
}

__global__ void PackFloats(const PackSource source, float* first) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < source.rows) first[source.first_row + row] = Read(source, row, 0);
}

}  // namespace

size_t PeakCount(const PackSource& source) {
  return Product(source.rows, GroupsOf(source.columns));
}

void PackMatrix(const PackSource& source, const MatrixShape& shape, int part, std::byte* matrix,
                float* peaks, cudaStream_t stream) {
  const Target target = {shape, part, matrix};
  const Element weight = shape.role == MatrixRole::kRouter ? Element::kBf16 : shape.scheme.weight;
  const int rows_each = weight == Element::kInt4 ? 2 * kWarps : kWarps;
  const dim3 grid(CeilDiv(source.rows, rows_each), GroupsOf(source.columns));
  if (source.scales == nullptr && (weight == Element::kE4m3 || weight == Element::kInt8)) {
    Check(cudaMemsetAsync(peaks, 0, PeakCount(source) * sizeof(float), stream));
    FindPeaks<<<grid, kWarps * kWarp, 0, stream>>>(source, shape.scheme, peaks);
  }
  if (weight == Element::kInt4) {
    PackInt4<<<grid, kWarps * kWarp, 0, stream>>>(source, target);
  } else {
    PackRows<<<grid, kWarps * kWarp, 0, stream>>>(source, target, peaks);
  }
  Check(cudaGetLastError());
}

void PackVector(const PackSource& source, float* first, cudaStream_t stream) {
  constexpr int kThreads = kWarps * kWarp;
  PackFloats<<<CeilDiv(source.rows, kThreads), kThreads, 0, stream>>>(source, first);
  Check(cudaGetLastError());
}

}  // namespace waybill::cuda
