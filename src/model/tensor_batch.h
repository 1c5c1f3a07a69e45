// Where another process has put some tensors for us to read. Nothing here has been checked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace waybill {

struct TensorBuffer {
  enum class Kind : uint8_t { kSharedMemory, kCudaIpc, kInline };

  Kind kind = Kind::kInline;
  std::string text;  // The shared memory's name, the handle's bytes, or the values themselves.
};

// Row-major values.
struct BatchTensor {
  std::string name;
  DType dtype = DType::kBf16;
  std::vector<int64_t> shape;
  uint64_t buffer = 0;
  uint64_t offset = 0;  // In bytes.
};

struct TensorBatch {
  std::vector<TensorBuffer> buffers;
  std::vector<BatchTensor> tensors;
};

}  // namespace waybill
