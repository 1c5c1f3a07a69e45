// A .pdtensor file is a pickle that paddle.load() reads: a header, the array's bytes in row-major
// order, then a footer. It evaluates to numpy.ndarray(shape, descriptor, bytearray(bytes)), and so
// needs only globals that Paddle's restricted unpickler allows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "replay/layout.h"

namespace waybill {

// The pickle counts the array's bytes in 32 bits.
constexpr size_t kMaxPdtensorBytes = UINT32_MAX;

// Requires that the array has at most kMaxPdtensorBytes.
std::string PdtensorHeader(std::span<const size_t> shape, const IdType& type);

// TUPLE1, REDUCE (the bytearray); TUPLE, REDUCE (the ndarray); STOP.
constexpr std::string_view kPdtensorFooter = "\x85RtR.";

}  // namespace waybill
