#include <algorithm>

#include "cuda/attention/attention.h"
#include "cuda/attention/fp8_page.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace waybill::cuda {
namespace {

constexpr int kWarps = 8;

// The model's index of what is stored at `index` of a head with `pairs` turned pairs.
__device__ int SourceIndex(int index, int pairs, bool interleaved) {
  return interleaved || index >= 2 * pairs ? index : index / 2 + index % 2 * pairs;
}

// Where a lane's two pairs come from, and what is done to them, in heads of one kind.
struct Recipe {
  int sources[4];
  float weights[4];
  float2 turns[2];
  bool normed;

  __device__ Recipe(const AttentionArguments& a, int row, int pairs, const float* norm)
      : normed(norm != nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sources[i] = SourceIndex(Lane() * 4 + i, pairs, a.rope_interleaved);
      weights[i] = normed && sources[i] < a.heads.dim ? norm[sources[i]] : 0;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int pair = Lane() * 2 + i;
      turns[i] = pair < pairs ? __ldcg(a.turns + row * pairs + pair) : float2{1, 0};
    }
  }

  __device__ uint2 Apply(const AttentionArguments& a, float (&x)[4]) const {
    if (normed) {
      const float squares = WarpSum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
      const float factor = __frsqrt_rn(squares / static_cast<float>(a.heads.dim) + a.norm_epsilon);
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = x[i] * factor * weights[i];
    }
    const auto turn = [&](int i) {
      const float2 by = turns[i];
      return PackBf16(x[2 * i] * by.x - x[2 * i + 1] * by.y, x[2 * i + 1] * by.x + x[2 * i] * by.y);
    };
    return {turn(0), turn(1)};
  }
};

// By a whole warp.
__device__ void StoreInCache(const AttentionArguments& a, const RowInfo& info, int kv_head,
                             bool is_value, uint2 four) {
  const int padded_dim = a.heads.padded_dim();
  std::byte* head = a.cache.HeadPage(info.page, kv_head);
  // A key that is never written gets no weight, but its value must not be NaN.
  const int stores = a.first_key == 1 && info.position == 1 ? 2 : 1;
#pragma unroll 1
  for (int i = 0; i < stores; ++i, four = {}) {
    const int slot = info.position % kPageTokens - i;
    if (a.heads.fp8) {
      StoreFp8Row(four, head, (is_value ? kPageTokens : 0) + slot, padded_dim);
    } else if (Lane() * 4 < padded_dim) {
      std::byte* half = head + (is_value ? HeadPageBytes(padded_dim) / 2 : 0);
      *reinterpret_cast<uint2*>(half + CacheOffset(slot, Lane() * 4)) = four;
    }
  }
}

// A warp takes kHeads heads of one row's q, k or v, and a lane two pairs of each.
template <int kHeads>
__global__ __launch_bounds__(kWarps* kWarp,
                             4) void PrepareKernel(const __grid_constant__ AttentionArguments a) {
  LetSuccessorStart();
  const Heads& heads = a.heads;
  const int row = blockIdx.x;
  const int query_runs = CeilDiv(heads.count, kHeads);
  const int kv_runs = CeilDiv(heads.kv_count, kHeads);
  const int run = blockIdx.y * kWarps + WarpIndex();
  if (row >= a.table.counts->rows || run >= query_runs + 2 * kv_runs) return AwaitPrevious();
  const RowInfo info = a.table.rows[row];
  const bool is_query = run < query_runs;
  const bool is_value = run >= query_runs + kv_runs;
  const int first = (is_query ? run : run - query_runs - (is_value ? kv_runs : 0)) * kHeads;
  const int end = is_query ? heads.count : heads.kv_count;
  const Recipe recipe(a, row, is_value ? 0 : a.rope_pairs,
                      is_value ? nullptr : (is_query ? a.q_norm : a.k_norm));
  const int before = is_query ? 0 : heads.count + (is_value ? heads.kv_count : 0);
  const Bf16* source =
      a.qkv + Product(row, PaddedWidth(heads.projected_width())) + (before + first) * heads.dim;
  AwaitPrevious();

  // No load is behind a test, so that all leave together.
  Bf16 stored[kHeads][4];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const Bf16* head = source + min(h, end - first - 1) * heads.dim;
#pragma unroll
    for (int i = 0; i < 4; ++i) stored[h][i] = head[min(recipe.sources[i], heads.dim - 1)];
  }
  uint2 turned[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    float x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = recipe.sources[i] < heads.dim ? ToFloat(stored[h][i]) : 0;
    turned[h] = recipe.Apply(a, x);
  }
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const uint2 four = turned[h];
    if (first + h >= end) break;
    if (!is_query) {
      StoreInCache(a, info, first + h, is_value, four);
    } else if (Lane() * 4 < heads.padded_dim()) {
      Bf16* query = a.queries + (Product(row, heads.count) + first + h) * heads.padded_dim();
      reinterpret_cast<uint2*>(query)[Lane()] = four;
    }
  }
}

template <int kHeads>
void LaunchPrepare(const AttentionArguments& a, int rows, cudaStream_t stream) {
  const int runs = CeilDiv(a.heads.count, kHeads) + 2 * CeilDiv(a.heads.kv_count, kHeads);
  Launch(PrepareKernel<kHeads>,
         {dim3(rows, CeilDiv(runs, kWarps)), dim3(std::min(runs, kWarps) * kWarp)}, stream, a);
}

}  // namespace

void PrepareHeads(const AttentionArguments& arguments, int rows, cudaStream_t stream) {
  (rows <= 128 ? LaunchPrepare<1> : LaunchPrepare<4>)(arguments, rows, stream);
}

}  // namespace waybill::cuda
