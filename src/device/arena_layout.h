#pragma once

#include <cstddef>

#include "base/arithmetic.h"
#include "device/weights.h"

namespace waybill {

// Hands out consecutive, aligned pieces of an arena. Run the same code twice: without an arena to
// learn the size, when every pointer is null, and then with one.
class ArenaLayout {
 public:
  explicit ArenaLayout(std::byte* start = nullptr, size_t alignment = kWeightAlignment)
      : start_(start), alignment_(alignment) {}

  template <class T>
  T* Take(size_t count) {
    return reinterpret_cast<T*>(TakeBytes(count * sizeof(T)));
  }

  std::byte* TakeBytes(size_t bytes);

  size_t size() const { return size_; }

 private:
  std::byte* start_;
  size_t alignment_;
  size_t size_ = 0;
};

}  // namespace waybill
