#pragma once

#include <functional>
#include <memory>

#include "cuda/memory.h"
#include "cuda/weights/pack.h"
#include "device/device.h"

namespace waybill::cuda {

// Carries tensors to the GPU, a bounded piece at a time, and packs them there. The methods are
// those of Device.
class Packer {
 public:
  Packer();

  bool Put(const Matrix& matrix, int index, int part, const Values& values);
  bool Put(const Vector& vector, int first, int count, const Values& values);
  void Copy(std::span<const std::byte> from, std::byte* to);
  uint64_t Checksum(std::span<const std::byte> bytes);

 private:
  void Fetch(const Values& values, PackSource& source);
  bool PackInPieces(const Values& values, int rows, int columns,
                    const std::function<void(const PackSource&)>& pack);

  Stream stream_;
  std::unique_ptr<Arena> piece_;
  std::unique_ptr<Arena> peaks_;
  std::unique_ptr<Arena> not_finite_;
};

size_t PackedBytes(const MatrixShape& shape);

reference::Quantized Unpack(const Matrix& matrix, int index, int part);

}  // namespace waybill::cuda
