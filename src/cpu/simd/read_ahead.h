#pragma once

#include <hwy/base.h>

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"

namespace waybill::cpu {

constexpr size_t kCacheLineBytes = 64;

// Asks for memory in order, a little at a time, so that it arrives while other memory is being
// worked on. It may run past the end of an array, so it holds a number and not a pointer.
class ReadAhead {
 public:
  // A loop that goes over its memory in several `passes` asks for it that much more slowly.
  explicit ReadAhead(const void* start, size_t skipped = 0, size_t passes = 1)
      : next_(reinterpret_cast<uintptr_t>(start) + skipped),
        pace_(CeilDiv(kCacheLineBytes, passes)) {}

  HWY_INLINE void Fetch(size_t bytes) {
    HWY_UNROLL(8)
    for (size_t i = 0; i < bytes; i += kCacheLineBytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + i));
    }
    next_ += bytes * pace_ / kCacheLineBytes;
  }

 private:
  uintptr_t next_;
  size_t pace_;
};

// For a loop whose memory is in the cache already.
struct NoReadAhead {
  static void Fetch(size_t /*bytes*/) {}
};

}  // namespace waybill::cpu
