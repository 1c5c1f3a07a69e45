#include "device/arena_layout.h"

namespace waybill {

std::byte* ArenaLayout::TakeBytes(size_t bytes) {
  std::byte* piece = start_ == nullptr ? nullptr : start_ + size_;
  size_ += RoundUp(bytes, alignment_);
  return piece;
}

}  // namespace waybill
