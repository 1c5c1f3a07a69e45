// A trace as other servers put it into a reply. Each form is row-major and little-endian.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "replay/config.h"
#include "replay/trace.h"

namespace waybill {

// The first three are [row][layer][top_k] over all layers, with zeros in the dense ones.
enum class TraceEncoding : uint8_t {
  kSglang,      // Base64 of int32.
  kVllm,        // Base64 of a .npy file: uint8 for up to 256 experts, else uint16.
  kPrimeRl,     // {"data", "shape", "start", "dtype"}, where data is base64 of those same types.
  kFastDeploy,  // Base64 of int64, [row][moe_layer][top_k].
};

// The rows from `start` on, if any, as a compact JSON value. Takes time for those rows alone.
// Throws Error unless each of their cells holds distinct ids below `shape.experts`.
std::string EncodeTrace(const Trace& trace, size_t start, const RoutingShape& shape,
                        TraceEncoding encoding);

// A JSON string, quotes included, that holds the bytes in padded base64.
std::string QuotedBase64(std::string_view bytes);

}  // namespace waybill
