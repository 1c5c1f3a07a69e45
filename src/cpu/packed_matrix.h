// How both sides of a GEMM lie in memory, which is the same on every instruction set.
//
// A matrix is cut into panels of 64 columns, one column to an output, so that vector lanes hold
// different outputs. A panel is four strips of 16 columns, and a strip is its groups of 128 inputs
// in order. A group is lines of 16 words and then, if it is quantized, 16 scales. A 32-bit word
// holds one column's codes for consecutive inputs.
//
// The first strips of all panels come first, then the second ones, and so on. So a thread reads
// four long streams side by side, which memory serves faster than one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/weights.h"
#include "quant/reference.h"

namespace waybill::cpu {

constexpr int kStripWidth = 16;  // Its line is a cache line.
constexpr int kPanelStrips = 4;
constexpr int kPanelWidth = kPanelStrips * kStripWidth;
// A gated panel holds this many outputs of the gate, then the same ones of the up projection.
constexpr int kGatedWidth = kPanelWidth / 2;

enum class Format : uint8_t { kF32, kBf16, kE4m3, kInt8, kInt4 };

constexpr bool HasScales(Format format) { return format > Format::kBf16; }

constexpr int CodeBits(Format format) {
  if (HasScales(format)) return format == Format::kInt4 ? 4 : 8;
  return format == Format::kF32 ? 32 : 16;
}

constexpr int CodesPerWord(Format format) { return 32 / CodeBits(format); }
constexpr int LinesPerGroup(Format format) { return kGroupSize / CodesPerWord(format); }

// Where a word's `i`th code starts. int4 fills the low nibbles first, so that one mask leaves four
// consecutive codes as bytes.
constexpr int CodeShift(Format format, int i) {
  return format == Format::kInt4 ? i % 4 * 8 + i / 4 * 4 : i * CodeBits(format);
}

// Integer weights are stored with this added, as x86 multiplies unsigned bytes by signed ones.
constexpr int CodeOffset(Format format) { return format == Format::kInt4 ? 8 : 128; }

// Of one strip.
constexpr size_t GroupWords(Format format) {
  return Product(LinesPerGroup(format) + (HasScales(format) ? 1 : 0), kStripWidth);
}

// One of the two is 1, as the scheme has it.
struct RowScales {
  float group = 1;
  float row = 1;  // The same in every group, and applied after the last.

  static RowScales Of(float scale, Span span) {
    return span == Span::kRow ? RowScales{.row = scale} : RowScales{.group = scale};
  }
  float value(Span span) const { return span == Span::kRow ? row : group; }
};

// A row of activations is a run of one of these two. Both start with their scales.
struct FloatGroup {
  RowScales scales;
  float codes[kGroupSize];  // Each as the number that it stands for.
};

struct IntGroup {
  RowScales scales;
  int8_t codes[kGroupSize];  // Within -127 to 127.
  // These take the weights' offset out again. For each half of the group there are two int16: -8
  // times the sum of codes 0 and 1 of every four, and the same for codes 2 and 3.
  uint32_t nibble_offsets[2];
  int32_t code_sum;
};

// Enough for a row of any scheme.
constexpr size_t MaxRowBytes(int inputs) { return GroupsOf(inputs) * sizeof(FloatGroup); }

// A view of a Matrix in that layout.
struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix);

  bool gated() const { return shape.role == MatrixRole::kGated; }
  bool integer_rows() const { return shape.scheme.activation == Element::kInt8; }
  bool one_scale_per_row() const { return shape.scheme.activation_span == Span::kRow; }
  // Of a row of results.
  int result_width() const { return gated() ? shape.part_outputs[0] : shape.outputs(); }
  size_t row_bytes() const {
    return groups * (integer_rows() ? sizeof(IntGroup) : sizeof(FloatGroup));
  }
  size_t bytes() const {
    return Product(shape.count, kPanelStrips, stream_words, sizeof(uint32_t));
  }

  int Column(int part, int output) const;

  // The column's word in the group's first line. Its others follow kStripWidth words apart.
  uint32_t* Words(int index, int column, int group) const {
    const size_t stream = Product(index, kPanelStrips) + column % kPanelWidth / kStripWidth;
    return reinterpret_cast<uint32_t*>(data) + stream * stream_words +
           (Product(column / kPanelWidth, groups) + group) * GroupWords(format) +
           column % kStripWidth;
  }

  // Requires HasScales(format).
  float* Scale(int index, int column, int group) const {
    return reinterpret_cast<float*>(Words(index, column, group) +
                                    Product(LinesPerGroup(format), kStripWidth));
  }

  MatrixShape shape;  // A router's has the default scheme.
  std::byte* data;
  Format format;
  int groups;
  int panels;
  size_t stream_words;  // From one strip of a panel to the next.
};

reference::Quantized Unpack(const PackedMatrix& matrix, int index, int part);

}  // namespace waybill::cpu
