#include "cuda/attention/attention.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace waybill::cuda {
namespace {

constexpr int kHeadsPerBlock = 8;

// The model's index of what is stored at `index` of a head with `pairs` turned pairs.
__device__ int SourceIndex(int index, int pairs, bool interleaved) {
  return interleaved || index >= 2 * pairs ? index : index / 2 + index % 2 * pairs;
}

// A warp for each row and head of q, k and v; a lane for two pairs.
__global__ __launch_bounds__(kHeadsPerBlock* kWarp) void PrepareKernel(
    const __grid_constant__ AttentionArguments a) {
  const Heads& heads = a.heads;
  const int row = blockIdx.x;
  const int head = blockIdx.y * kHeadsPerBlock + WarpIndex();
  const int all_heads = heads.count + 2 * heads.kv_count;
  if (row >= a.table.counts->rows || head >= all_heads) return AwaitPrevious();
  const RowInfo info = a.table.rows[row];
  const bool is_query = head < heads.count;
  const bool is_value = head >= heads.count + heads.kv_count;
  const int pairs = is_value ? 0 : a.rope_pairs;
  const float* norm = is_value ? nullptr : (is_query ? a.q_norm : a.k_norm);
  const int first = Lane() * 4;
  int sources[4];
  float weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sources[i] = SourceIndex(first + i, pairs, a.rope_interleaved);
    weights[i] = norm != nullptr && sources[i] < heads.dim ? norm[sources[i]] : 0;
  }
  float2 turns[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = first / 2 + i;
    turns[i] = pair < pairs ? __ldcg(a.turns + row * pairs + pair) : float2{1, 0};
  }
  AwaitPrevious();

  const Bf16* source = a.qkv + Product(row, PaddedWidth(all_heads * heads.dim)) + head * heads.dim;
  float x[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = sources[i] < heads.dim ? ToFloat(source[sources[i]]) : 0;
  if (norm != nullptr) {
    const float squares = WarpSum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
    const float factor = __frsqrt_rn(squares / static_cast<float>(heads.dim) + a.norm_epsilon);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = x[i] * factor * weights[i];
  }
  const auto turn = [&](int i) {
    const float2 by = turns[i];
    return PackBf16(x[2 * i] * by.x - x[2 * i + 1] * by.y, x[2 * i + 1] * by.x + x[2 * i] * by.y);
  };
  const int padded_dim = heads.padded_dim();
  if (first >= padded_dim) return;
  void* out = a.queries + (Product(row, heads.count) + head) * padded_dim + first;
  if (!is_query) {
    out = a.cache.HeadPage(info.page, (head - heads.count) % heads.kv_count, padded_dim) +
          (is_value ? HeadPageBytes(padded_dim) / 2 : 0) +
          CacheOffset(info.position % kPageTokens, first);
  }
  *static_cast<uint2*>(out) = {turn(0), turn(1)};
}

}  // namespace

void PrepareHeads(const AttentionArguments& arguments, int rows, cudaStream_t stream) {
  const int all_heads = arguments.heads.count + 2 * arguments.heads.kv_count;
  Launch(PrepareKernel,
         {dim3(rows, CeilDiv(all_heads, kHeadsPerBlock)), dim3(kHeadsPerBlock * kWarp)}, stream,
         arguments);
}

}  // namespace waybill::cuda
