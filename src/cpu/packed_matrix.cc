#include "cpu/packed_matrix.h"

#include <bit>
#include <numeric>

#include "quant/rounding.h"

namespace waybill::cpu {
namespace {

Format FormatOf(const MatrixShape& shape) {
  if (shape.role == MatrixRole::kRouter) return Format::kF32;
  if (shape.scheme.weight == Element::kBf16) return Format::kBf16;
  if (shape.scheme.weight == Element::kE4m3) return Format::kE4m3;
  return shape.scheme.weight == Element::kInt8 ? Format::kInt8 : Format::kInt4;
}

float Decode(Format format, uint32_t word, int i) {
  const uint32_t code = word >> CodeShift(format, i) & ~0U >> (32 - CodeBits(format));
  if (!HasScales(format)) return std::bit_cast<float>(code << (32 - CodeBits(format)));
  if (format == Format::kE4m3) return FromE4m3(code);
  return static_cast<float>(static_cast<int>(code) - CodeOffset(format));
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& matrix)
    : shape(matrix.shape),
      data(matrix.data),
      format(FormatOf(shape)),
      groups(GroupsOf(shape.inputs)),
      panels(CeilDiv(result_width(), gated() ? kGatedWidth : kPanelWidth)),
      stream_words(Product(panels, groups, GroupWords(format))) {
  if (shape.role == MatrixRole::kRouter) shape.scheme = {};
}

int PackedMatrix::Column(int part, int output) const {
  if (gated()) {
    return output / kGatedWidth * kPanelWidth + part * kGatedWidth + output % kGatedWidth;
  }
  return std::accumulate(shape.part_outputs.begin(), shape.part_outputs.begin() + part, output);
}

reference::Quantized Unpack(const PackedMatrix& matrix, int index, int part) {
  const Format format = matrix.format;
  reference::Quantized result = {.groups = matrix.groups};
  for (int output = 0; output < matrix.shape.part_outputs[part]; ++output) {
    const int column = matrix.Column(part, output);
    for (int group = 0; group < matrix.groups; ++group) {
      const uint32_t* words = matrix.Words(index, column, group);
      for (int k = 0; k < kGroupSize; ++k) {
        const uint32_t word = words[Product(k / CodesPerWord(format), kStripWidth)];
        result.codes.push_back(Decode(format, word, k % CodesPerWord(format)));
      }
      result.scales.push_back(HasScales(format) ? *matrix.Scale(index, column, group) : 1.0f);
    }
  }
  return result;
}

}  // namespace waybill::cpu
