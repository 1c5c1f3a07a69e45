#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "device/device.h"

namespace waybill {

// Floats rounded to one of a checkpoint's types.
class TypedValues {
 public:
  TypedValues(DType dtype, std::span<const float> values);

  HostValues view() const { return {dtype_, bytes_.data()}; }

 private:
  DType dtype_;
  std::vector<std::byte> bytes_;
};

// Seeded weights on a device, with copies on the host for the plain formulas. Each has an arena of
// its own. Storing a value that the device refuses throws.
class TestWeights {
 public:
  explicit TestWeights(Device& device) : device_(device) {}

  // Near normal. Each row, and each block of 128 by 128, has a magnitude of its own, so that a
  // scale taken from the wrong one shows.
  std::vector<float> RandomRows(int rows, int inputs, float deviation);

  // Its outputs are about `gain` times as large as its inputs.
  Matrix MakeMatrix(const MatrixShape& shape, float gain = 1);
  Vector MakeVector(int size, float mean, float deviation);
  Vector MakeNorm(int size) { return MakeVector(size, 1, 0.3f); }
  Linear MakeLinear(const MatrixShape& shape, bool biased);
  Mlp MakeMlp(int hidden, int width, const Scheme& scheme, bool biased);

  void Store(const Matrix& matrix, int index, int part, const Values& values);
  void Store(const Matrix& matrix, int index, int part, std::span<const float> values);
  void Store(const Vector& vector, const Values& values);

  const std::vector<float>& values(const Matrix& matrix, int index = 0, int part = 0) const;
  const std::vector<float>& values(const Vector& vector) const;
  // By quant/reference.h.
  const reference::Quantized& Quantized(const Matrix& matrix, int index, int part) const;

 private:
  using Key = std::tuple<const void*, int, int>;

  std::byte* Allocate(size_t bytes);
  RandomValues NextRandom(float mean, float deviation);

  Device& device_;
  uint64_t streams_ = 0;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::map<Key, std::vector<float>> values_;
  mutable std::map<Key, reference::Quantized> quantized_;
};

}  // namespace waybill
