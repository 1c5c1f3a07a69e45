#include "test_weights.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/arithmetic.h"

namespace waybill {
namespace {

std::vector<float> Expand(const Values& values, size_t count) {
  std::vector<float> floats(count);
  const auto* host = std::get_if<HostValues>(&values);
  for (size_t i = 0; i < count; ++i) {
    floats[i] = host != nullptr ? LoadAsFloat(host->dtype, host->data, i)
                                : std::get<RandomValues>(values).At(i);
  }
  return floats;
}

void RequireAccepted(bool accepted) {
  if (!accepted) throw std::runtime_error("Put() refused finite values");
}

}  // namespace

TypedValues::TypedValues(DType dtype, std::span<const float> values)
    : dtype_(dtype), bytes_(values.size() * SizeOf(dtype)) {
  if (dtype == DType::kF32) {
    std::memcpy(bytes_.data(), values.data(), bytes_.size());
    return;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits = dtype == DType::kBf16
                              ? ToBf16(values[i]).bits
                              : std::bit_cast<uint16_t>(static_cast<_Float16>(values[i]));
    std::memcpy(&bytes_[i * sizeof bits], &bits, sizeof bits);
  }
}

std::vector<float> TestWeights::RandomRows(int rows, int inputs, float deviation) {
  // One stream alone takes only a thousand values.
  const RandomValues coarse = NextRandom(0, deviation);
  const RandomValues fine = NextRandom(0, deviation / 100);
  const RandomValues row_octaves = NextRandom(0, 0.3f);
  const RandomValues block_octaves = NextRandom(0, 0.3f);
  std::vector<float> values(Product(rows, inputs));
  float magnitude = 0;
  for (size_t row = 0, i = 0; i < values.size(); ++row) {
    for (int input = 0; input < inputs; ++input, ++i) {
      if (input % kGroupSize == 0) {
        const size_t block = row / kGroupSize * GroupsOf(inputs) + input / kGroupSize;
        magnitude = std::exp2(row_octaves.At(row) + block_octaves.At(block));
      }
      values[i] = magnitude * (coarse.At(i) + fine.At(i));
    }
  }
  return values;
}

Matrix TestWeights::MakeMatrix(const MatrixShape& shape, float gain) {
  const Matrix matrix = {shape, Allocate(device_.PackedBytes(shape))};
  const float deviation = gain / std::sqrt(static_cast<float>(shape.inputs));
  for (int index = 0; index < shape.count; ++index) {
    for (int part = 0; part < 3 && shape.part_outputs[part] > 0; ++part) {
      Store(matrix, index, part, RandomRows(shape.part_outputs[part], shape.inputs, deviation));
    }
  }
  return matrix;
}

Vector TestWeights::MakeVector(int size, float mean, float deviation) {
  const Vector vector = {size, reinterpret_cast<float*>(Allocate(Product(size, sizeof(float))))};
  const std::vector<float> floats = Expand(NextRandom(mean, deviation), size);
  const int cut = size / 2;  // In two pieces, as the bias of a matrix with two parts is.
  RequireAccepted(device_.Put(vector, cut, size - cut, HostValues{DType::kF32, &floats[cut]}));
  RequireAccepted(device_.Put(vector, 0, cut, HostValues{DType::kF32, floats.data()}));
  values_[{vector.data, 0, 0}] = floats;
  return vector;
}

Linear TestWeights::MakeLinear(const MatrixShape& shape, bool biased) {
  return {MakeMatrix(shape), biased ? MakeVector(shape.outputs(), 0, 0.3f) : Vector{}};
}

Mlp TestWeights::MakeMlp(int hidden, int width, const Scheme& scheme, bool biased) {
  return {MakeLinear({MatrixRole::kGated, 1, {width, width}, hidden, scheme}, biased),
          MakeLinear({MatrixRole::kLinear, 1, {hidden}, width, scheme}, biased)};
}

void TestWeights::Store(const Matrix& matrix, int index, int part, const Values& values) {
  RequireAccepted(device_.Put(matrix, index, part, values));
  const Key key = {matrix.data, index, part};
  values_[key] = Expand(values, Product(matrix.shape.part_outputs[part], matrix.shape.inputs));
  quantized_.erase(key);
}

void TestWeights::Store(const Matrix& matrix, int index, int part, std::span<const float> values) {
  Store(matrix, index, part, HostValues{DType::kF32, values.data()});
}

void TestWeights::Store(const Vector& vector, const Values& values) {
  RequireAccepted(device_.Put(vector, 0, vector.size, values));
  values_[{vector.data, 0, 0}] = Expand(values, vector.size);
}

const std::vector<float>& TestWeights::values(const Matrix& matrix, int index, int part) const {
  return values_.at({matrix.data, index, part});
}

const std::vector<float>& TestWeights::values(const Vector& vector) const {
  return values_.at({vector.data, 0, 0});
}

const reference::Quantized& TestWeights::Quantized(const Matrix& matrix, int index,
                                                   int part) const {
  const auto [entry, is_new] = quantized_.try_emplace({matrix.data, index, part});
  if (is_new) {
    entry->second = reference::QuantizeWeights(values(matrix, index, part), matrix.shape.inputs,
                                               matrix.shape.scheme);
  }
  return entry->second;
}

std::byte* TestWeights::Allocate(size_t bytes) {
  return arenas_
      .emplace_back(device_.Allocate(ArenaTag::kWeights, RoundUp(bytes, kWeightAlignment)))
      ->data();
}

RandomValues TestWeights::NextRandom(float mean, float deviation) {
  return {DeriveKey(1, streams_++), mean, deviation};
}

}  // namespace waybill
