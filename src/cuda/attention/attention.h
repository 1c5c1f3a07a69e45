// Paged attention whose bits are the same in prefill, chunked prefill and split decode.
//
// Keys are cut into segments at fixed absolute positions. Each segment's softmax starts afresh, and
// segments are folded from left to right: by the block that computed them or, after a split, by
// the next kernel. The plan decides who does each operation, never which are done.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/layout.h"
#include "cuda/step/table.h"
#include "device/blocks.h"

namespace waybill::cuda {

constexpr int kSegmentPages = 4;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kQueriesPerWarpgroup = 64;

struct Heads {
  int count, kv_count, dim;
  bool fp8;  // Whether the cache is.

  constexpr int group() const { return count / kv_count; }
  constexpr int width() const { return count * dim; }
  constexpr int projected_width() const { return (count + 2 * kv_count) * dim; }
  constexpr int padded_dim() const { return PaddedHeadDim(dim); }
  constexpr int page_bytes() const {
    return fp8 ? Fp8HeadPageBytes(padded_dim()) : HeadPageBytes(padded_dim());
  }
};

inline Heads HeadsOf(const DecoderShape& shape) {
  return {shape.heads, shape.kv_heads, shape.head_dim, shape.fp8_cache};
}

constexpr size_t LayerPageBytes(const Heads& heads) {
  return Product(heads.kv_count, heads.page_bytes());
}

struct LayerCache {
  std::byte* first_page;
  size_t page_stride;
  int head_stride;

  constexpr std::byte* HeadPage(PageId page, int kv_head) const {
    return first_page + page * page_stride + Product(kv_head, head_stride);
  }
};

struct AttentionArguments {
  StepTable table;
  // Tasks were planned for the furthest position that their one row may have. The rows tell.
  bool positions_in_rows;
  int first_key;
  Heads heads;
  int group = heads.group();
  uint32_t group_reciprocal = UINT32_MAX / (2 * group) + 1;
  LayerCache cache;

  const Bf16* qkv;      // The projection's output.
  const float* q_norm;  // Both or neither.
  const float* k_norm;
  float norm_epsilon;
  const float2* turns;  // [row][pair]
  int rope_pairs;
  bool rope_interleaved;

  // [row][head][padded dim]. Here and in cached keys, RoPE's pairs are adjacent whatever the
  // model's order, which leaves their products as they were.
  Bf16* queries;
  float scale;             // From a score to a power of two.
  const std::byte* zeros;  // One slab of a page.
  unsigned* tickets;
  bool reads_once;  // Each page, as in decoding.

  // A partial of a split row: each head's unnormalized output, and its level and mass.
  float* partial_outputs;  // [partial][head][dim]
  float2* partial_totals;  // [partial][head]
  Bf16* outputs;           // [row][head][dim], padded with zeros to whole groups.
  RowBuffer out;

  // A query's position within its range, without a division.
  constexpr int PositionOf(int query) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(query)} * group_reciprocal >> 31);
  }
  // Whether Attend() writes the rows that are not split to `out` itself, and not to `outputs`.
  constexpr bool finishes_whole_rows() const {
    return heads.dim == kGroupSize && out.takes_lone_groups();
  }
};

// To be called in this order.
// Applies the norms and RoPE, and writes the queries and the cache.
void PrepareHeads(const AttentionArguments& arguments, int rows, cudaStream_t stream);
// `warpgroups`, 1 or 2, must be those that the tasks were planned for.
void Attend(const AttentionArguments& arguments, int warpgroups, int multiprocessors,
            cudaStream_t stream);
// Folds split rows, and turns all that are not yet into the output projection's input.
void FinishHeads(const AttentionArguments& arguments, int rows, cudaStream_t stream);

}  // namespace waybill::cuda
