#pragma once

#include <cstddef>
#include <cstdint>

#include "base/ids.h"
#include "cpu/packed_matrix.h"
#include "device/blocks.h"

namespace waybill::cpu {

constexpr int kMaxHeadDim = 512;

// A page is, for each layer and KV head, its keys and then its values, all bf16. The keys are lines
// of 64 words with one column to a position, so that their scores are a GEMM. The values are
// [position][padded_dim]. An FP8 cache has a byte in place of each bf16, and then a scale for each
// key and each value.
class PageLayout {
 public:
  static_assert(kPageTokens == kPanelWidth);

  explicit PageLayout(const DecoderShape& shape, std::byte* cache = nullptr)
      : cache_(cache),
        layers_(shape.layers + shape.draft_layers),
        kv_heads_(shape.kv_heads),
        padded_dim_(RoundUp(shape.head_dim, kPanelWidth)),
        fp8_(shape.fp8_cache) {}

  int padded_dim() const { return padded_dim_; }
  size_t page_bytes() const { return Product(layers_, kv_heads_, HeadBytes()); }
  int key_elements() const { return kPageTokens * padded_dim_; }  // As many as the values have.

  std::byte* Page(PageId page) const { return cache_ + page * page_bytes(); }

  std::byte* Head(PageId page, int layer, int kv_head) const {
    return Page(page) + (layer * kv_heads_ + kv_head) * HeadBytes();
  }

  // Of a position's element within a head.
  static int KeyIndex(int slot, int element) {
    return (element / 2 * kPanelWidth + slot) * 2 + element % 2;
  }
  int ValueIndex(int slot, int element) const {
    return key_elements() + slot * padded_dim_ + element;
  }

  // Each key's twice, as its elements lie in a line, and then the values'.
  float* Scales(std::byte* head) const {
    return reinterpret_cast<float*>(head + Product(2, key_elements()));
  }

 private:
  size_t HeadBytes() const {
    return fp8_ ? Product(2, key_elements()) + Product(3, kPageTokens, sizeof(float))
                : Product(2, key_elements(), sizeof(Bf16));
  }

  std::byte* cache_;
  int layers_;
  int kv_heads_;
  int padded_dim_;
  bool fp8_;
};

}  // namespace waybill::cpu
