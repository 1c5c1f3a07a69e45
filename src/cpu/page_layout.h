#pragma once

#include <cstddef>
#include <cstdint>

#include "base/ids.h"
#include "cpu/packed_matrix.h"
#include "device/blocks.h"

namespace waybill::cpu {

constexpr int kMaxHeadDim = 512;

// A page is, for each layer and KV head, its keys and then its values, all bf16. The keys are lines
// of a panel with one column to a position, so that their scores are a GEMM. The values are
// [position][padded_dim].
class PageLayout {
 public:
  static_assert(kPageTokens == kPanelWidth);

  explicit PageLayout(const DecoderShape& shape, std::byte* cache = nullptr)
      : cache_(cache),
        layers_(shape.layers + shape.draft_layers),
        kv_heads_(shape.kv_heads),
        padded_dim_(RoundUp(shape.head_dim, kPanelWidth)) {}

  int padded_dim() const { return padded_dim_; }
  size_t page_bytes() const { return Product(layers_, kv_heads_, 2, KeyBytes()); }

  std::byte* Page(PageId page) const { return cache_ + page * page_bytes(); }

  uint32_t* Keys(PageId page, int layer, int kv_head) const {
    return reinterpret_cast<uint32_t*>(Head(page, layer, kv_head));
  }

  uint16_t* Values(PageId page, int layer, int kv_head) const {
    return reinterpret_cast<uint16_t*>(Head(page, layer, kv_head) + KeyBytes());
  }

 private:
  size_t KeyBytes() const { return Product(kPageTokens, padded_dim_, sizeof(Bf16)); }

  std::byte* Head(PageId page, int layer, int kv_head) const {
    return Page(page) + Product(layer * kv_heads_ + kv_head, 2, KeyBytes());
  }

  std::byte* cache_;
  int layers_;
  int kv_heads_;
  int padded_dim_;
};

}  // namespace waybill::cpu
