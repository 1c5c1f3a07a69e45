// Where weights, GEMM inputs and cached keys lie in device memory. All are stored as the tensor
// cores want them in shared memory, so that plain bulk copies load them and no tensor map is
// needed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "device/weights.h"
#include "quant/scheme.h"

namespace waybill::cuda {

// A slab is 128 bytes of each row: one group of e4m3, or half a group of bf16.
constexpr int kSlabBytes = 128;

constexpr int SlabsPerGroup(Element element) { return element == Element::kBf16 ? 2 : 1; }

// The offset of a byte within a slab, in wgmma's 128-byte swizzle.
template <class Index>
constexpr Index Swizzled(Index row, int byte) {
  return row * kSlabBytes + (byte ^ static_cast<int>(row % 8) * 16);
}

// Weights that wgmma cannot read as they are stored pass through registers. Those that meet bf16
// activations are widened there.
constexpr bool ExpandsWeights(const Scheme& scheme) { return scheme.weight != scheme.activation; }
constexpr bool WidensWeights(const Scheme& scheme) {
  return ExpandsWeights(scheme) && scheme.activation == Element::kBf16;
}

// ---- Weights: [matrix][block of 256 rows][slab] ----
// A block is four panels of codes, then their scales. A panel is the 64 rows of one wgmma.

constexpr int kPanelRows = 64;
constexpr int kBlockPanels = 4;
constexpr int kBlockRows = kBlockPanels * kPanelRows;
// A gated panel is 32 gate rows, then their 32 up rows, so SwiGLU fits in any tile's epilogue.
constexpr int kGatedRows = kPanelRows / 2;

constexpr int PanelCodeBytes(Element weight) {
  return kPanelRows * kSlabBytes / (weight == Element::kInt4 ? 2 : 1);
}

constexpr int PanelScaleBytes(Element weight) {
  return weight == Element::kBf16 ? 0 : kPanelRows * static_cast<int>(sizeof(float));
}

constexpr int BlockBytes(Element weight) {
  return kBlockPanels * (PanelCodeBytes(weight) + PanelScaleBytes(weight));
}

// The stride of a GEMM's output rows. What lies beyond the true width is written as zero.
constexpr int PaddedWidth(int outputs) { return RoundUp(outputs, kBlockRows); }

constexpr int PackedRows(const MatrixShape& shape) { return PaddedWidth(shape.outputs()); }

constexpr int PackedSlabs(const MatrixShape& shape) {
  return GroupsOf(shape.inputs) * SlabsPerGroup(shape.scheme.weight);
}

constexpr size_t MatrixBytes(const MatrixShape& shape) {
  return Product(PackedRows(shape) / kBlockRows, PackedSlabs(shape),
                 BlockBytes(shape.scheme.weight));
}

constexpr int PackedRow(const MatrixShape& shape, int part, int output) {
  if (shape.role == MatrixRole::kGated) {
    return output / kGatedRows * kPanelRows + part * kGatedRows + output % kGatedRows;
  }
  return (part > 0 ? shape.part_outputs[0] : 0) + (part > 1 ? shape.part_outputs[1] : 0) + output;
}

// A thread of a wgmma owns rows r and r + 8 of a panel. This numbers those pairs.
constexpr int RowPair(int row) { return row % kBlockRows / 16 * 8 + row % 8; }

constexpr size_t BlockOffset(const MatrixShape& shape, int row, int slab) {
  return (Product(row / kBlockRows, PackedSlabs(shape)) + slab) * BlockBytes(shape.scheme.weight);
}

// Weights that are widened lie so that a word's even bytes, and its odd ones, make a register each.
constexpr int StoredInput(const Scheme& scheme, int input) {
  if (!WidensWeights(scheme)) return input;
  return input / 16 * 16 + input % 8 * 2 + input / 8 % 2;
}

// The byte that holds a weight. int4 codes are in the order of the threads' registers, with row r
// in the low nibble and row r + 8 in the high one.
constexpr size_t CodeOffset(const MatrixShape& shape, int row, int input) {
  const int byte = StoredInput(shape.scheme, input) * SlabsPerGroup(shape.scheme.weight);
  const size_t block = BlockOffset(shape, row, byte / kSlabBytes);
  const int k = byte % kSlabBytes;
  if (shape.scheme.weight != Element::kInt4) return block + Swizzled(row % kBlockRows, k);
  const int panel = row % kBlockRows / kPanelRows;
  const int thread = RowPair(row % kPanelRows) * 4 + k / 4 % 4;
  const int chunk = (panel * 2 + k / 64) * 128 + thread;
  return block + Product(chunk * 4 + k / 16 % 4, 4) + k % 4;
}

constexpr size_t ScaleOffset(const MatrixShape& shape, int row, int group) {
  return BlockOffset(shape, row, group) +
         Product(kBlockPanels, PanelCodeBytes(shape.scheme.weight)) +
         Product(RowPair(row) * 2 + row / 8 % 2, sizeof(float));
}

// A nibble is what expands most cheaply to the activations' type. For bf16 that is q + 8, and for
// int8 it is q itself, which becomes the byte 16 * q.
// The e4m3 bytes 0 to 16 are the numbers 0 to 16 times 2^-9, so q / 256 is the byte
// sign << 7 | 2 * |q|. That nibble is (|q| - sign) << 1 | sign, which reaches -8, and adding 129
// for each sign bit turns it into the byte: seven instructions expand eight weights.
constexpr uint32_t ToNibble(int code, Element activation) {
  if (activation == Element::kE4m3) return code < 0 ? -2 * code - 1 : 2 * code;
  return activation == Element::kInt8 ? code & 15 : code + 8;
}

constexpr int FromNibble(uint32_t nibble, Element activation) {
  int code = -8;
  while (ToNibble(code, activation) != nibble) ++code;
  return code;
}

// Undoes what the expansion multiplied the codes by.
constexpr float CodeUnit(const Scheme& scheme) {
  if (scheme.weight != Element::kInt4 || scheme.activation == Element::kBf16) return 1;
  return scheme.activation == Element::kE4m3 ? 256 : 1.0f / 16;
}

// ---- The router: fp32, [group][tile of 16 experts], then in the order of a warp's loads ----

constexpr int kRouterTile = 64;  // Experts are padded to whole ones. A block's four warps take one.

constexpr size_t RouterIndex(int experts, int expert, int input) {
  const int tile = input / kGroupSize * (RoundUp(experts, kRouterTile) / 16) + expert / 16;
  const int load = input % kGroupSize / 16 * 2 + expert / 8 % 2;
  return (Product(tile, 16) + load) * kGroupSize + Product(expert % 8, 16) + input % 16;
}

// ---- A GEMM's input ----

// Each matrix's rows start at a multiple of this, the period of the swizzle.
constexpr int kRowAlignment = 8;

// Rows that nobody wrote may hold anything, NaN included.
struct RowBuffer {
  std::byte* values = nullptr;  // [slab][row], swizzled.
  float* scales = nullptr;      // [row] or [group][row], by the scheme's span. None for bf16.
  int capacity = 0;             // A multiple of kRowAlignment.
  int groups = 0;
  Scheme scheme;

  constexpr std::byte* At(unsigned row, unsigned byte) const {
    return values + Product(byte / kSlabBytes * capacity + row, kSlabBytes) +
           (byte % kSlabBytes ^ row % 8 * 16);
  }
  constexpr bool scales_whole_rows() const {
    return scheme.activation != Element::kBf16 && scheme.activation_span == Span::kRow;
  }
  // Whether a kernel that holds one group of a row can store it: see rows/fragment.cuh.
  constexpr bool takes_lone_groups() const {
    return scheme.activation != Element::kInt8 && scheme.rotation == 0 && !scales_whole_rows();
  }
};

// ---- The cache: [page][layer][KV head][keys, values][slab][position], bf16 ----

constexpr int kMaxHeadDim = 128;

constexpr int PaddedHeadDim(int head_dim) { return head_dim <= 64 ? 64 : kMaxHeadDim; }

constexpr int kPageSlabBytes = kPageTokens * kSlabBytes;

// The keys and values of one KV head in one page and layer.
constexpr int HeadPageBytes(int padded_dim) { return 2 * kPageTokens * padded_dim * 2; }

// Likewise in an FP8 cache, whose layout is in attention/fp8_page.cuh.
constexpr int Fp8HeadPageBytes(int padded_dim) { return 2 * kPageTokens * (padded_dim + 4); }

// The byte offset of an element within a head's keys, or within its values.
constexpr int CacheOffset(int position, int element) {
  return element / 64 * kPageSlabBytes + Swizzled(position, element % 64 * 2);
}

}  // namespace waybill::cuda
