#include "cuda/weights/packer.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/check.h"
#include "cuda/layout.h"
#include "cuda/weights/checksum.h"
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
  if (shape.scheme.weight == Element::kInt8) return static_cast<int8_t>(byte);
  return static_cast<float>(FromNibble(byte >> (row / 8 % 2 * 4) & 15, shape.scheme.activation));
}

}  // namespace

Packer::Packer()
    : stream_(MakeStream()),
      piece_(AllocateOnDevice(ArenaTag::kScratch, kPieceValues * sizeof(float))),
      peaks_(AllocateOnDevice(ArenaTag::kScratch, kPieceValues / kGroupSize * sizeof(float))),
      not_finite_(AllocatePinned(sizeof(int))) {}

// Makes the source's rows readable on the device.
void Packer::Fetch(const Values& values, PackSource& source) {
  const auto upload = [&](const void* rows, size_t row_bytes, const Arena& to) {
    Check(cudaMemcpyAsync(to.data(),
                          static_cast<const std::byte*>(rows) + source.first_row * row_bytes,
                          source.rows * row_bytes, cudaMemcpyHostToDevice, stream_.get()));
    return to.data();
  };
  if (const auto* host = std::get_if<HostValues>(&values)) {
    source.dtype = host->dtype;
    source.data = upload(host->data, source.columns * SizeOf(host->dtype), *piece_);
  } else if (const auto* shared = std::get_if<DeviceValues>(&values)) {
    source.dtype = shared->dtype;
    source.data = static_cast<const std::byte*>(shared->data) +
                  Product(source.first_row, source.columns, SizeOf(shared->dtype));
  } else if (const auto* quantized = std::get_if<QuantizedValues>(&values)) {
    const size_t groups = GroupsOf(source.columns);
    source.data = upload(quantized->codes, groups * kGroupSize, *piece_);
    source.scales =
        reinterpret_cast<const float*>(upload(quantized->scales, groups * sizeof(float), *peaks_));
  } else {
    source.random = std::get<RandomValues>(values);
  }
}

bool Packer::PackInPieces(const Values& values, int rows, int columns,
                          const std::function<void(const PackSource&)>& pack) {
  PackSource source = {.columns = columns,
                       .not_finite = reinterpret_cast<int*>(not_finite_->data())};
  *source.not_finite = 0;
  const auto piece_rows =
      static_cast<int>(kPieceValues / RoundUp(columns, kGroupSize) / kGroupSize * kGroupSize);
  for (; source.first_row < rows; source.first_row += piece_rows) {
    source.rows = std::min(piece_rows, rows - source.first_row);
    Fetch(values, source);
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

void Packer::Copy(std::span<const std::byte> from, std::byte* to) {
  Check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDeviceToDevice, stream_.get()));
  Check(cudaStreamSynchronize(stream_.get()));
}

uint64_t Packer::Checksum(std::span<const std::byte> bytes) {
  auto* on_device = reinterpret_cast<unsigned long long*>(peaks_->data());
  uint64_t sum = 0;
  Check(cudaMemsetAsync(on_device, 0, sizeof(sum), stream_.get()));
  AddChecksum(bytes, on_device, stream_.get());
  Check(cudaMemcpyAsync(&sum, on_device, sizeof(sum), cudaMemcpyDeviceToHost, stream_.get()));
  Check(cudaStreamSynchronize(stream_.get()));
  return sum;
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
