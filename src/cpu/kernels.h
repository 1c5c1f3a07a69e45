// All of the CPU's arithmetic, as tasks that each run on one thread. The code is in simd/, and is
// compiled once for each instruction set. Every set gives the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "cpu/packed_matrix.h"
#include "cpu/page_layout.h"
#include "device/blocks.h"
#include "device/step.h"
#include "quant/combine_tree.h"

namespace waybill::cpu {

// The floats in the widest vector. Sums across lanes use this many on every instruction set.
constexpr int kVirtualLanes = 16;

// Some outputs of one part of a matrix. Where scales span blocks, they must be one block's.
struct PackTask {
  const PackedMatrix& matrix;
  const Values& values;  // Of the whole part.
  int index, part;
  int first, count;  // At most kGroupSize.
};

// What becomes of y, a sum with its bias. Gated matrices give bf16(silu(bf16(gate)) * bf16(up)).
enum class Finish : uint8_t {
  kRound,       // out = bf16(y * the row's weight)
  kDivide,      // out = y / constant
  kAccumulate,  // out = fma(constant, bf16(y), out)
};

struct Gemm {
  PackedMatrix matrix;
  const std::byte* inputs = nullptr;  // Rows from Kernels::quantize, row_bytes() apart.
  const int32_t* sources = nullptr;   // Optional: which input each row takes.
  const float* bias = nullptr;        // Optional.
  const float* weights = nullptr;     // Optional: one for each row.
  Finish finish = Finish::kRound;
  float constant = 1;
  float* out = nullptr;  // [row][result_width()]
};

// A block's sums for one panel stay in the first-level cache beside one group of weights.
constexpr int kBlockRows = 48;

// Consecutive rows that meet the same one of a Matrix's `count` matrices.
struct RowBlock {
  int index = 0;
  int first = 0;
  int count = 0;  // At most kBlockRows.
};

// Returns the end of what it wrote.
inline RowBlock* CutIntoBlocks(int index, int first, int count, RowBlock* blocks) {
  for (int done = 0; done < count; done += kBlockRows) {
    *blocks++ = {index, first + done, std::min(kBlockRows, count - done)};
  }
  return blocks;
}

// One row of a step, in one layer.
struct AttentionRow {
  const DecoderShape& shape;
  const PageLayout& cache;
  const AttentionBlock& block;
  const PageId* pages;  // Its sequence's, from position 0.
  int position;
  float* qkv;
};

// Whatever the number of queries for each KV head, this many rows of them fill whole tiles.
constexpr int kRunRows = 6;

// Neighbouring rows of one sequence, whose queries share their walks over its keys.
struct AttentionRun {
  AttentionRow first;
  int rows;
  // If so, each row's position follows the last one's, in the same page. Otherwise all are equal.
  bool causal;
  size_t qkv_stride;
  float* out;  // The first row's results, for all heads. It may be that row's `qkv`.
  size_t out_stride;
};

// Rows to be summed by the combine tree: single experts', or whole subtrees' by their first expert.
struct Terms {
  bool packed = false;  // The rows are Bf16, not floats.
  int count = 0;
  std::array<ExpertId, kMaxTopK> ids = {};
  std::array<const void*, kMaxTopK> rows = {};

  void Add(ExpertId id, const void* row) {
    ids[count] = id;
    rows[count++] = row;
  }
};

struct DrawTask {
  const Draw& draw;
  std::span<const float> logits;
  std::span<const LogitEdit> edits;
  std::span<const TokenId> probes;
  float* work;  // DrawWorkSize() floats.
  std::span<TokenLogprob> tops;
  float* probe_logprobs;
  uint32_t* kept_set;  // Optional.
};

constexpr size_t DrawWorkSize(int vocabulary) { return Product(2, vocabulary) + kVirtualLanes; }

struct Kernels {
  std::string_view target;

  // False if a value is not finite.
  bool (*pack)(const PackTask& task);
  void (*embed)(const PackedMatrix& table, TokenId token, float scale, float* out);
  void (*normalize)(std::span<const float> row, const float* weights, float epsilon, float* out);
  // Rotates and quantizes a row as `matrix` takes it.
  void (*quantize)(const float* row, const PackedMatrix& matrix, std::byte* out);
  void (*multiply)(const Gemm& gemm, const RowBlock& block, int panel);

  // Writes the cosines of position * frequencies, then the sines, all times `magnitude`.
  void (*rope_turns)(std::span<const float> frequencies, int position, float magnitude, float* out);
  // Both act on one KV head and its queries. The first applies the qk-norm and RoPE in place, and
  // writes K and V to the page. `turns` has an angle for each element that turns, negative for the
  // first of a pair.
  void (*append_to_cache)(const AttentionRow& row, int kv_head, const float* turns);
  void (*attend)(const AttentionRun& run, int kv_head);

  void (*choose_experts)(const Router& router, std::span<const float> logits,
                         std::span<ExpertId> ids, float* weights);
  // residual = fma(residual_scale, the terms' sum + `shared`, residual). `shared` may be null.
  void (*combine)(const DecoderShape& shape, const Terms& terms, const float* shared,
                  float* residual);
  void (*presum)(const DecoderShape& shape, const Terms& terms, Bf16* out);
  // Between a row from `quantize` and the codes and scales of a RecordLayout.
  void (*encode_row)(const std::byte* row, const PackedMatrix& matrix, std::byte* record,
                     float* scales);
  void (*decode_row)(const std::byte* record, const float* scales, const PackedMatrix& matrix,
                     std::byte* row);

  DrawResult (*draw)(const DrawTask& task);

  // Reads aligned bytes as that many equal runs, side by side. Each is a multiple of 256 long.
  void (*probe_memory)(std::span<const std::byte> bytes, int streams);
  // Multiplies in registers as kF32, kInt8 or kInt4 weights are. Returns the number of products.
  size_t (*probe_arithmetic)(Format weights);
};

// Those that this processor runs, best first.
std::vector<Kernels> SupportedKernels();

}  // namespace waybill::cpu
