#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "model/tensor_batch.h"

namespace waybill {

// Reads {"buffers", "tensors"} as docs/weight-updates.md describes them. One buffer may stand for
// the `payload` that came with the text. Throws RequestError.
TensorBatch ReadTensorBatch(std::string_view text, std::optional<std::string> payload = {});

}  // namespace waybill
