// Attention among all patches of an image: an online softmax on mma.sync. A warp has 16 queries,
// of which a thread holds rows Lane() / 4 and 8 later, and in each run of 8 columns the pair
// Lane() % 4. The block's warps share each tile of keys, while the next one loads.
#include <cuda_pipeline_primitives.h>

#include <numbers>

#include "cuda/launch.cuh"
#include "cuda/vision/kernels.h"
#include "cuda/warp.cuh"
#include "image/patches.h"

namespace waybill::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr int kThreads = kPatchTile / kWarpQueries * kWarp;
constexpr int kTileKeys = 64;

// A block for each padded patch. Turns q and k, and lays all three out by head.
__global__ void SplitHeadsKernel(const __grid_constant__ PatchAttention a) {
  __shared__ float2 turns[kMaxHeadDim / 2];
  const int patch = blockIdx.x;
  const int half = a.head_dim / 2;
  const int quarter = a.head_dim / 4;
  if (const int pair = threadIdx.x; pair < half) {
    const PatchPlace place(patch, a.cell_columns);
    const auto position = static_cast<float>(pair < quarter ? place.row : place.column);
    sincosf(position * a.frequencies[pair % quarter], &turns[pair].y, &turns[pair].x);
  }
  __syncthreads();
  const int padded = PaddedPatchHead(a.head_dim);
  for (int head = WarpIndex(); head < 3 * a.heads; head += kThreads / kWarp) {
    for (int i = Lane(); i < padded; i += kWarp) {
      float x = 0;
      if (patch < a.qkv.count && i < a.head_dim) {
        const Bf16* in = a.qkv.Row(patch) + head * a.head_dim;
        x = ToFloat(in[i]);
        if (head < 2 * a.heads) {
          const float partner = i < half ? -ToFloat(in[i + half]) : ToFloat(in[i - half]);
          const float2 turn = turns[i < half ? i : i - half];
          x = fmaf(partner, turn.y, x * turn.x);
        }
      }
      a.Head(0, head, patch)[i] = ToBf16(x);
    }
  }
}

// Rows are an odd number of 16-byte chunks apart, so that no eight of them share a bank.
template <int kDim>
struct KeyTile {
  Bf16 keys[kTileKeys][kDim + 8];
  Bf16 values[kTileKeys][kDim + 8];
};

template <int kDim>
__device__ void StartLoading(const PatchAttention& a, int head, int first, KeyTile<kDim>& tile) {
  constexpr int kChunks = kDim / 8;
  const Bf16* keys = a.Head(1, head, first);
  const Bf16* values = a.Head(2, head, first);
  for (int i = threadIdx.x; i < kTileKeys * kChunks; i += kThreads) {
    __pipeline_memcpy_async(&tile.keys[i / kChunks][i % kChunks * 8], keys + 8 * i, 16);
    __pipeline_memcpy_async(&tile.values[i / kChunks][i % kChunks * 8], values + 8 * i, 16);
  }
  __pipeline_commit();
}

// Four 8x8 matrices. Lanes 8m to 8m + 7 name the rows of matrix m.
template <bool kTransposed>
__device__ uint4 LoadMatrices(const Bf16* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  uint4 m;
  if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone): it does not read assembly.
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

// sums (16x8) += a (16x16) * b (16x8). In `a`, x and z are the upper row and z and w the later
// columns. In `sums`, the first two are the upper row.
__device__ void Mma(float (&sums)[4], uint4 a, uint32_t b_first, uint32_t b_later) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_later));
}

template <int kDim>
class WarpQueries {
 public:
  __device__ WarpQueries(const PatchAttention& a, int head, int upper_row) {
    const auto* upper = reinterpret_cast<const uint32_t*>(a.Head(0, head, upper_row)) + Lane() % 4;
    const uint32_t* lower = upper + 8 * kDim / 2;
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      queries_[k] = {upper[8 * k], lower[8 * k], upper[8 * k + 4], lower[8 * k + 4]};
    }
  }

  // `scale` is for powers of two. Requires at least one key.
  __device__ void Attend(const KeyTile<kDim>& tile, int keys, float scale) {
    float scores[kTileKeys / 8][4] = {};
    Score(tile, scores);
    if (keys < kTileKeys) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        if (i / 4 * 8 + Lane() % 4 * 2 + i % 2 >= keys) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    Weigh<0>(scores, scale);
    Weigh<1>(scores, scale);
    AddValues(tile, scores);
  }

  __device__ void Write(const PatchAttention& a, int head, int upper_row) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = totals_[row] + __shfl_xor_sync(kAllLanes, totals_[row], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      const int patch = upper_row + 8 * row;
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        const int element = 8 * n + Lane() % 4 * 2;
        if (patch >= a.qkv.count || element >= a.head_dim) continue;
        *reinterpret_cast<uint32_t*>(a.out.At(patch, 2 * (head * a.head_dim + element))) =
            PackBf16(sums_[n][2 * row] / total, sums_[n][2 * row + 1] / total);
      }
    }
  }

 private:
  using Scores = float[kTileKeys / 8][4];

  __device__ void Score(const KeyTile<kDim>& tile, Scores& scores) const {
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kTileKeys / 16; ++n) {
        const uint4 b = LoadMatrices<false>(
            &tile.keys[16 * n + Lane() / 16 * 8 + Lane() % 8][16 * k + Lane() / 8 % 2 * 8]);
        Mma(scores[2 * n], queries_[k], b.x, b.y);
        Mma(scores[2 * n + 1], queries_[k], b.z, b.w);
      }
    }
  }

  // Turns one row's scores into weights, and shrinks what earlier tiles gave to match.
  template <int kRow>
  __device__ void Weigh(Scores& scores, float scale) {
    float peak = -INFINITY;
#pragma unroll
    for (const auto& run : scores) peak = fmaxf(peak, fmaxf(run[2 * kRow], run[2 * kRow + 1]));
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
    peak = fmaxf(peak * scale, peaks_[kRow]);
    const float shrink = exp2f(peaks_[kRow] - peak);
    peaks_[kRow] = peak;
    totals_[kRow] *= shrink;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      float& score = scores[i / 2][2 * kRow + i % 2];
      score = exp2f(fmaf(score, scale, -peak));
      totals_[kRow] += score;
    }
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) sums_[i / 2][2 * kRow + i % 2] *= shrink;
  }

  __device__ void AddValues(const KeyTile<kDim>& tile, const Scores& weights) {
#pragma unroll
    for (int k = 0; k < kTileKeys / 16; ++k) {
      const auto& first = weights[2 * k];
      const auto& later = weights[2 * k + 1];
      const uint4 a = {PackBf16(first[0], first[1]), PackBf16(first[2], first[3]),
                       PackBf16(later[0], later[1]), PackBf16(later[2], later[3])};
#pragma unroll
      for (int n = 0; n < kDim / 16; ++n) {
        const uint4 b =
            LoadMatrices<true>(&tile.values[16 * k + Lane() % 16][16 * n + Lane() / 16 * 8]);
        Mma(sums_[2 * n], a, b.x, b.y);
        Mma(sums_[2 * n + 1], a, b.z, b.w);
      }
    }
  }

  uint4 queries_[kDim / 16];
  float sums_[kDim / 8][4] = {};
  float peaks_[2] = {-INFINITY, -INFINITY};  // Scaled.
  float totals_[2] = {};                     // Of this thread's columns.
};

// The grid is tiles of queries by heads.
template <int kDim>
__global__ __launch_bounds__(kThreads, kDim < kMaxHeadDim ? 2 : 1) void AttendPatchesKernel(
    const __grid_constant__ PatchAttention a) {
  extern __shared__ uint4 tile_memory[];
  auto* tiles = reinterpret_cast<KeyTile<kDim>*>(tile_memory);
  const int head = blockIdx.y;
  const int upper_row = blockIdx.x * kPatchTile + WarpIndex() * kWarpQueries + Lane() / 4;
  const float scale = std::numbers::log2e_v<float> / sqrtf(static_cast<float>(a.head_dim));
  StartLoading(a, head, 0, tiles[0]);
  WarpQueries<kDim> queries(a, head, upper_row);
  for (int first = 0, turn = 0; first < a.qkv.count; first += kTileKeys, turn ^= 1) {
    __pipeline_wait_prior(0);
    __syncthreads();  // This tile is whole, and no warp still reads the other.
    if (first + kTileKeys < a.qkv.count) StartLoading(a, head, first + kTileKeys, tiles[turn ^ 1]);
    queries.Attend(tiles[turn], a.qkv.count - first, scale);
  }
  queries.Write(a, head, upper_row);
}

template <int kDim>
void LaunchAttention(const PatchAttention& arguments, cudaStream_t stream) {
  Launch(AttendPatchesKernel<kDim>,
         {.grid = dim3(arguments.padded_patches() / kPatchTile, arguments.heads),
          .block = dim3(kThreads),
          .shared_bytes = 2 * sizeof(KeyTile<kDim>),
          .overlaps = false},
         stream, arguments);
}

}  // namespace

void AttendPatches(const PatchAttention& arguments, cudaStream_t stream) {
  Launch(SplitHeadsKernel,
         {.grid = dim3(arguments.padded_patches()), .block = dim3(kThreads), .overlaps = false},
         stream, arguments);
  if (PaddedPatchHead(arguments.head_dim) == kMaxHeadDim) {
    LaunchAttention<kMaxHeadDim>(arguments, stream);
  } else {
    LaunchAttention<PaddedPatchHead(0)>(arguments, stream);
  }
}

}  // namespace waybill::cuda
