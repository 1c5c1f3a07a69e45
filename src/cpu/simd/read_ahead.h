#pragma once

#include <hwy/base.h>

#include <cstddef>
#include <cstdint>

namespace waybill::cpu {

constexpr size_t kCacheLineBytes = 64;

// Asks for some streams of memory, a cache line of each at a time, so that they arrive while other
// memory is being worked on. It may run past an array's end, so it holds numbers and not pointers.
template <int kStreams>
class ReadAhead {
 public:
  // The first stream starts `lead` bytes after `start`, and the others follow `spacing` bytes
  // apart. All move on by `pace` bytes with each request.
  ReadAhead(const void* start, size_t lead, size_t spacing, size_t pace)
      : next_(reinterpret_cast<uintptr_t>(start) + lead), spacing_(spacing), pace_(pace) {}

  // For one run of memory, kStreams lines at a time.
  explicit ReadAhead(const void* start)
      : ReadAhead(start, 0, kCacheLineBytes, kStreams * kCacheLineBytes) {}

  HWY_INLINE void Fetch() {
    HWY_UNROLL(4)
    for (size_t stream = 0; stream < kStreams; ++stream) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + stream * spacing_));
    }
    next_ += pace_;
  }

 private:
  uintptr_t next_;
  size_t spacing_;
  size_t pace_;
};

}  // namespace waybill::cpu
