// RoPE, the KV cache and causal attention.
#if defined(WAYBILL_CPU_SIMD_ATTENTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_ATTENTION_INL_H_
#undef WAYBILL_CPU_SIMD_ATTENTION_INL_H_
#else
#define WAYBILL_CPU_SIMD_ATTENTION_INL_H_
#endif

#include "cpu/simd/rows-inl.h"
#include "cpu/simd/tile-inl.h"
#include "quant/cache_scale.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

inline void RopeTurns(std::span<const float> frequencies, int position, float magnitude,
                      float* out) {
  const int size = static_cast<int>(frequencies.size());
  for (int i = 0; i < size; i += kLanes) {
    const Turn turn =
        TurnBy(hn::Mul(LoadAt(frequencies.data(), i, size), Splat(static_cast<float>(position))));
    StoreAt(hn::Mul(turn.cosine, Splat(magnitude)), out, i, size);
    StoreAt(hn::Mul(turn.sine, Splat(magnitude)), out + size, i, size);
  }
}

// The norm, RoPE and rounding of one head of q or k, in place.
inline void PrepareHead(const DecoderShape& shape, const Vector& norm, const float* turns,
                        float* head) {
  const int dim = shape.head_dim;
  const int pairs = static_cast<int>(shape.rope.frequencies.size());
  const int turned = 2 * pairs;
  if (norm) Normalize(std::span(head, dim), norm.data, shape.norm_epsilon, head);
  float swapped[kMaxHeadDim];
  if (!shape.rope.interleaved) std::rotate_copy(head, head + pairs, head + turned, swapped);
  for (int i = 0; i < dim; i += kLanes) {
    const Floats x = LoadAt(head, i, dim);
    const Floats partner =
        shape.rope.interleaved ? hn::Reverse2(kF32, x) : LoadAt(swapped, i, turned);
    const Floats y = hn::MulAdd(partner, LoadAt(turns + turned, i, turned),
                                hn::Mul(x, LoadAt(turns, i, turned, 1)));
    StoreAt(RoundBf16(y), head, i, dim);
  }
}

inline void StoreHead(const float* head, int dim, int padded_dim, uint16_t* out) {
  for (int i = 0; i < padded_dim; i += kLanes) StoreBf16(LoadAt(head, i, dim), out + i);
}

// Returns the head's scale.
inline float StoreHead(const float* head, int dim, int padded_dim, uint8_t* out) {
  const float scale = CacheScale(PeakOf(head, dim));
  for (int i = 0; i < padded_dim; i += kLanes) {
    const Floats rounded = RoundE4m3(hn::Mul(LoadAt(head, i, dim), Splat(1 / scale)));
    hn::StoreU(hn::TruncateTo(kU8, EncodeE4m3(rounded)), kU8, out + i);
  }
  return scale;
}

// `Code` is the type of the cache's elements.
template <class Code>
void StoreKeyAndValue(const AttentionRow& row, const float* key, const float* value,
                      std::byte* head) {
  const int dim = row.shape.head_dim;
  const int slot = row.position % kPageTokens;
  auto* stored = reinterpret_cast<Code*>(head);
  Code codes[kMaxHeadDim];
  const auto store_key = [&] { return StoreHead(key, dim, row.cache.padded_dim(), codes); };
  const auto store_value = [&] {
    return StoreHead(value, dim, row.cache.padded_dim(), stored + row.cache.ValueIndex(slot, 0));
  };
  if constexpr (sizeof(Code) == 1) {
    float* scales = row.cache.Scales(head);
    std::fill_n(scales + PageLayout::KeyIndex(slot, 0), 2, store_key());
    scales[2 * kPageTokens + slot] = store_value();
  } else {
    store_key();
    store_value();
  }
  for (int i = 0; i < dim; i += 2)
    std::copy_n(codes + i, 2, stored + PageLayout::KeyIndex(slot, i));
}

// Writes a head of an FP8 cache as a bf16 cache would hold it.
HWY_NOINLINE inline void WidenHead(const PageLayout& cache, std::byte* head, uint16_t* out) {
  const auto* codes = reinterpret_cast<const uint8_t*>(head);
  const float* scales = cache.Scales(head);
  const auto widen = [&](int i, Floats scale) HWY_ATTR {
    const Words top_bytes = hn::ShiftLeft<24>(hn::PromoteTo(kU32, hn::LoadU(kU8, codes + i)));
    StoreBf16(hn::Mul(DecodeE4m3(top_bytes), scale), out + i);
  };
  for (int i = 0; i < cache.key_elements(); i += kLanes) {
    widen(i, hn::LoadU(kF32, scales + i % (2 * kPageTokens)));
  }
  for (int slot = 0; slot < kPageTokens; ++slot) {
    for (int i = 0; i < cache.padded_dim(); i += kLanes) {
      widen(cache.ValueIndex(slot, i), Splat(scales[2 * kPageTokens + slot]));
    }
  }
}

inline void AppendToCache(const AttentionRow& row, const float* turns) {
  const DecoderShape& shape = row.shape;
  const int dim = shape.head_dim;
  const PageId page = row.pages[row.position / kPageTokens];
  for (int head = 0; head < shape.heads; ++head) {
    PrepareHead(shape, row.block.q_norm, turns, row.qkv + Product(head, dim));
  }
  for (int head = 0; head < shape.kv_heads; ++head) {
    float* key = row.qkv + Product(shape.heads + head, dim);
    PrepareHead(shape, row.block.k_norm, turns, key);
    const auto store = shape.fp8_cache ? StoreKeyAndValue<uint8_t> : StoreKeyAndValue<uint16_t>;
    store(row, key, key + Product(shape.kv_heads, dim),
          row.cache.Head(page, row.block.layer, head));
  }
}

// One query's online softmax, a page at a time.
struct QueryState {
  // Turns a page's dot products into `weights`, and shrinks what earlier pages gave to match.
  // Whatever lies outside the slots [begin, end) is ignored.
  HWY_NOINLINE void Weigh(int begin, int end, float scale, int padded_dim) {
    Floats scores[kPageTokens / kLanes];
    Floats largest = Splat(peak);
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats slots = hn::Iota(kF32, i);
      const auto present = hn::And(hn::Ge(slots, Splat(static_cast<float>(begin))),
                                   hn::Lt(slots, Splat(static_cast<float>(end))));
      const Floats score = hn::Mul(hn::Load(kF32, weights + i), Splat(scale));
      scores[i / kLanes] = hn::IfThenElse(present, score, Splat(-kInfinity));
      largest = hn::Max(largest, scores[i / kLanes]);
    }
    largest = hn::MaxOfLanes(kF32, largest);
    const Floats shrink = Exp(hn::Sub(Splat(peak), largest));
    peak = hn::GetLane(largest);
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats weight = Exp(hn::Sub(scores[i / kLanes], largest));
      hn::Store(weight, kF32, weights + i);
      hn::Store(hn::MulAdd(hn::Load(kF32, totals + i), shrink, weight), kF32, totals + i);
    }
    for (int i = 0; i < padded_dim; i += kLanes) {
      hn::Store(hn::Mul(hn::Load(kF32, sums + i), shrink), kF32, sums + i);
    }
  }

  void Start(const float* head, int dim, int padded_dim) {
    for (int i = 0; i < padded_dim; i += kLanes) {
      hn::Store(LoadAt(head, i, dim), kF32, query + i);
      hn::Store(hn::Zero(kF32), kF32, sums + i);
    }
    std::fill_n(totals, kPageTokens, 0.0f);
    peak = -kInfinity;
  }

  void Finish(int dim, float* out) const {
    const auto total = static_cast<float>(
        SumOf(kPageTokens, [&](int i) HWY_ATTR { return hn::Load(kF32, totals + i); }));
    for (int i = 0; i < dim; i += kLanes) {
      StoreAt(RoundBf16(hn::Div(hn::Load(kF32, sums + i), Splat(total))), out, i, dim);
    }
  }

  HWY_ALIGN float query[kMaxHeadDim];
  float sums[kMaxHeadDim];     // Of the weighted values.
  float weights[kPageTokens];  // Of the current page's keys.
  float totals[kPageTokens];   // Of the weights, apart for each place in a page.
  float peak;
};

template <int kHeads>
HWY_INLINE void ScoreKeys(const uint32_t* keys, int dim, QueryState* states) {
  using Tile = FloatTile<kHeads>;
  const float* queries[kHeads];
  for (int h = 0; h < kHeads; ++h) queries[h] = states[h].query;
  HWY_UNROLL(1)
  for (int column = 0; column < kPageTokens; column += Tile::kColumns) {
    Tile tile;
    tile.template AddLines<Format::kBf16>(queries, keys + column, CeilDiv(dim, 2));
    HWY_UNROLL(24)
    for (int i = 0; i < kHeads * Tile::kVectors; ++i) {
      const int h = i / Tile::kVectors;
      const int v = i % Tile::kVectors;
      hn::Store(tile.sums[h][v], kF32, &states[h].weights[column + v * kLanes]);
    }
  }
}

template <int kHeads>
HWY_INLINE void AddValues(const uint16_t* values, int begin, int end, int padded_dim,
                          QueryState* states) {
  using Tile = FloatTile<kHeads>;
  const float* weights[kHeads];
  for (int h = 0; h < kHeads; ++h) weights[h] = states[h].weights;
  for (int column = 0; column < padded_dim; column += Tile::kColumns) {
    Tile tile;
    for (int key = begin; key < end; ++key) {
      Floats columns[Tile::kVectors];
      HWY_UNROLL(4)
      for (int v = 0; v < Tile::kVectors; ++v) {
        columns[v] = FromBf16(hn::LoadU(kU16, &values[key * padded_dim + column + v * kLanes]));
      }
      tile.Add(weights, key, columns);
    }
    HWY_UNROLL(24)
    for (int i = 0; i < kHeads * Tile::kVectors; ++i) {
      const int h = i / Tile::kVectors;
      const int v = i % Tile::kVectors;
      float* sum = &states[h].sums[column + v * kLanes];
      hn::Store(hn::Add(hn::Load(kF32, sum), tile.sums[h][v]), kF32, sum);
    }
  }
}

// Walks the pages once for `heads` queries, which share each load.
template <int kHeads = kTileRows>
void WalkPages(const AttentionRow& row, int kv_head, int heads, QueryState* states) {
  if constexpr (kHeads > 1) {
    if (heads < kHeads) return WalkPages<kHeads - 1>(row, kv_head, heads, states);
  }
  const int padded_dim = row.cache.padded_dim();
  HWY_ALIGN uint16_t widened[2 * kPageTokens * kMaxHeadDim];
  for (int first = 0; first <= row.position; first += kPageTokens) {
    const PageId page = row.pages[first / kPageTokens];
    const int begin = first == 0 ? row.block.first_key : 0;
    const int end = std::min(kPageTokens, row.position + 1 - first);
    std::byte* stored = row.cache.Head(page, row.block.layer, kv_head);
    if (row.shape.fp8_cache) WidenHead(row.cache, stored, widened);
    const uint16_t* head = row.shape.fp8_cache ? widened : reinterpret_cast<uint16_t*>(stored);
    ScoreKeys<kHeads>(reinterpret_cast<const uint32_t*>(head), row.shape.head_dim, states);
    HWY_UNROLL(1)
    for (int h = 0; h < kHeads; ++h) {
      states[h].Weigh(begin, end, row.shape.attention_scale, padded_dim);
    }
    AddValues<kHeads>(head + row.cache.key_elements(), begin, end, padded_dim, states);
  }
}

inline void Attend(const AttentionRow& row, int kv_head, float* out) {
  const int dim = row.shape.head_dim;
  const int group = row.shape.heads / row.shape.kv_heads;
  const int per_walk = CeilDiv(group, CeilDiv(group, kTileRows));
  const int end = (kv_head + 1) * group;
  QueryState states[kTileRows];
  for (int first = kv_head * group; first < end; first += per_walk) {
    const int heads = std::min(per_walk, end - first);
    for (int h = 0; h < heads; ++h) {
      states[h].Start(row.qkv + Product(first + h, dim), dim, row.cache.padded_dim());
    }
    WalkPages(row, kv_head, heads, states);
    for (int h = 0; h < heads; ++h) states[h].Finish(dim, out + Product(first + h, dim));
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
