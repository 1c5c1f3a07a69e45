#include "cuda/weights/packer.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/check.h"
#include "cuda/layout.h"
#include "quant/rounding.h"

namespace waybill::cuda {
namespace {

// Holds 128 rows of any matrix that CheckSupport() admits.
constexpr size_t kPieceValues = size_t{16} << 20;

size_t BytesOfOne(const MatrixShape& shape) {
  if (shape.role != MatrixRole::kRouter) return MatrixBytes(shape);
  return Product(RoundUp(shape.inputs, kGroupSize), RoundUp(shape.outputs(), kRouterTile),
                 sizeof(float));
}

template <class T>
T ReadAt(const std::vector<std::byte>& bytes, size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof(T));
  return value;
}

float ReadCode(const std::vector<std::byte>& bytes, const MatrixShape& shape, int row, int input) {
  const size_t offset = CodeOffset(shape, row, input);
  if (shape.scheme.weight == Element::kBf16) return ToFloat(ReadAt<Bf16>(bytes, offset));
  const auto byte = ReadAt<uint8_t>(bytes, offset);
  if (shape.scheme.weight == Element::kE4m3) return FromE4m3(byte);
  return static_cast<float>(FromNibble(byte >> (row / 8 % 2 * 4) & 15));
}

}  // namespace

Packer::Packer()
    : stream_(MakeStream()),
      piece_(AllocateOnDevice(ArenaTag::kScratch, kPieceValues * sizeof(float))),
      peaks_(AllocateOnDevice(ArenaTag::kScratch, kPieceValues / kGroupSize * sizeof(float))),
      not_finite_(AllocatePinned(sizeof(int))) {}

bool Packer::PackInPieces(const Values& values, int rows, int columns,
                          const std::function<void(const PackSource&)>& pack) {
  PackSource source = {.columns = columns,
                       .not_finite = reinterpret_cast<int*>(not_finite_->data())};
  *source.not_finite = 0;
  const auto piece_rows =
      static_cast<int>(kPieceValues / RoundUp(columns, kGroupSize) / kGroupSize * kGroupSize);
  for (; source.first_row < rows; source.first_row += piece_rows) {
    source.rows = std::min(piece_rows, rows - source.first_row);
    if (const auto* host = std::get_if<HostValues>(&values)) {
      const size_t row_bytes = columns * SizeOf(host->dtype);
      Check(cudaMemcpyAsync(
          piece_->data(), static_cast<const std::byte*>(host->data) + source.first_row * row_bytes,
          source.rows * row_bytes, cudaMemcpyHostToDevice, stream_.get()));
      source.dtype = host->dtype;
      source.data = piece_->data();
    } else {
      source.random = std::get<RandomValues>(values);
    }
    pack(source);
  }
  Check(cudaStreamSynchronize(stream_.get()));
  return *source.not_finite == 0;
}

bool Packer::Put(const Matrix& matrix, int index, int part, const Values& values) {
  const MatrixShape& shape = matrix.shape;
  return PackInPieces(values, shape.part_outputs[part], shape.inputs,
                      [&](const PackSource& source) {
                        PackMatrix(source, shape, part, matrix.data + index * BytesOfOne(shape),
                                   reinterpret_cast<float*>(peaks_->data()), stream_.get());
                      });
}

bool Packer::Put(const Vector& vector, int first, int count, const Values& values) {
  return PackInPieces(values, count, 1, [&](const PackSource& source) {
    PackVector(source, vector.data + first, stream_.get());
  });
}

size_t PackedBytes(const MatrixShape& shape) { return shape.count * BytesOfOne(shape); }

reference::Quantized Unpack(const Matrix& matrix, int index, int part) {
  const MatrixShape& shape = matrix.shape;
  std::vector<std::byte> bytes(BytesOfOne(shape));
  Check(cudaMemcpy(bytes.data(), matrix.data + index * bytes.size(), bytes.size(),
                   cudaMemcpyDeviceToHost));
  reference::Quantized result = {.groups = GroupsOf(shape.inputs)};
  for (int output = 0; output < shape.part_outputs[part]; ++output) {
    const int row = PackedRow(shape, part, output);
    for (int input = 0; input < result.groups * kGroupSize; ++input) {
      result.codes.push_back(ReadCode(bytes, shape, row, input));
    }
    for (int group = 0; group < result.groups; ++group) {
      const bool scaled = shape.scheme.weight != Element::kBf16;
      result.scales.push_back(scaled ? ReadAt<float>(bytes, ScaleOffset(shape, row, group)) : 1.0f);
    }
  }
  return result;
}

}  // namespace waybill::cuda
