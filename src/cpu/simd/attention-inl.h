// RoPE, the KV cache and causal attention.
#if defined(WAYBILL_CPU_SIMD_ATTENTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_ATTENTION_INL_H_
#undef WAYBILL_CPU_SIMD_ATTENTION_INL_H_
#else
#define WAYBILL_CPU_SIMD_ATTENTION_INL_H_
#endif

#include <utility>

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

inline void AppendToCache(const AttentionRow& row, int kv_head, const float* turns) {
  const DecoderShape& shape = row.shape;
  const int dim = shape.head_dim;
  const int group = shape.heads / shape.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    PrepareHead(shape, row.block.q_norm, turns, row.qkv + Product(head, dim));
  }
  float* key = row.qkv + Product(shape.heads + kv_head, dim);
  PrepareHead(shape, row.block.k_norm, turns, key);
  const auto store = shape.fp8_cache ? StoreKeyAndValue<uint8_t> : StoreKeyAndValue<uint16_t>;
  store(row, key, key + Product(shape.kv_heads, dim),
        row.cache.Head(row.pages[row.position / kPageTokens], row.block.layer, kv_head));
}

// One query's online softmax, a page at a time.
struct QueryState {
  // Turns a page's dot products into `weights`, and shrinks what earlier pages gave to match.
  // Whatever lies outside the slots [begin, end) is ignored.
  HWY_NOINLINE void Weigh(int begin, int end, float scale, int padded_dim) {
    constexpr int kVectors = kPageTokens / kLanes;
    if (begin > 0 || end < kPageTokens) {
      for (int i = 0; i < kPageTokens; i += kLanes) {
        const Floats slots = hn::Iota(kF32, i);
        const auto present = hn::And(hn::Ge(slots, Splat(static_cast<float>(begin))),
                                     hn::Lt(slots, Splat(static_cast<float>(end))));
        const Floats score = hn::Mul(hn::Load(kF32, weights + i), Splat(scale));
        hn::Store(hn::IfThenElse(present, score, Splat(-kInfinity)), kF32, weights + i);
      }
      scale = 1;
    }
    Floats scores[kVectors];
    Floats largest = Splat(peak);
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      scores[v] = hn::Mul(hn::Load(kF32, weights + Product(v, kLanes)), Splat(scale));
      largest = hn::Max(largest, scores[v]);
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

  void Start(const float* head, int dim, int padded_dim, int last_position) {
    for (int i = 0; i < padded_dim; i += kLanes) {
      hn::Store(LoadAt(head, i, dim), kF32, query + i);
      hn::Store(hn::Zero(kF32), kF32, sums + i);
    }
    for (int i = 0; i < kPageTokens; i += kLanes) {
      hn::Store(hn::Zero(kF32), kF32, totals + i);
      hn::Store(hn::Zero(kF32), kF32, weights + i);
    }
    peak = -kInfinity;
    keys = last_position + 1;
  }

  // Of the slots that it sees in the page that starts at position `first`.
  int End(int first) const { return std::min(kPageTokens, keys - first); }

  void Finish(int dim, float* out) const {
    const auto total = static_cast<float>(
        SumOf(kPageTokens, [&](int i) HWY_ATTR { return hn::Load(kF32, totals + i); }));
    const auto mean = [&](int i) HWY_ATTR {
      return RoundBf16(hn::Div(hn::Load(kF32, sums + i), Splat(total)));
    };
    for (int i = 0; i < dim; i += 2 * kLanes) {
      const Floats even = mean(i);
      const Floats odd = mean(i + kLanes);
      StoreAt(hn::InterleaveWholeLower(kF32, even, odd), out, i, dim);
      if (i + kLanes < dim)
        StoreAt(hn::InterleaveWholeUpper(kF32, even, odd), out, i + kLanes, dim);
    }
  }

  HWY_ALIGN float query[kMaxHeadDim];
  // Of the weighted values. Each two vectors hold the even elements and then the odd ones, which is
  // how bf16 pairs come apart.
  float sums[kMaxHeadDim];
  float weights[kPageTokens];  // Of the current page's keys.
  float totals[kPageTokens];   // Of the weights, apart for each place in a page.
  float peak;
  int keys;
};

// This and AddValues() each ask for the memory that is `next` to be read.
template <int kQueries>
HWY_INLINE void ScoreKeys(const uint32_t* keys, int end, int dim, QueryState* states,
                          const void* next) {
  constexpr int kVectors = ThisMachine::TileVectors(kQueries);
  ReadAhead<kVectors * kLanes / kStripWidth> ahead(next);
  const auto queries = [&](int q) { return states[q].query; };
  HWY_UNROLL(1)
  for (int column = 0; column < end; column += kVectors * kLanes) {
    FloatTile<kQueries, kVectors> tile;
    tile.template AddLines<Format::kBf16>(queries, {keys + column, kPageTokens, kStripWidth},
                                          CeilDiv(dim, 2), ahead);
    ForEachSum<kQueries, kVectors>([&](int q, int v) HWY_ATTR {
      hn::Store(tile.sums[q][v], kF32, &states[q].weights[column + v * kLanes]);
    });
  }
}

// A query never touches a value that it does not see, which may be NaN.
template <int kQueries>
HWY_INLINE void AddValues(const uint32_t* pairs, int first, int begin, int padded_dim,
                          QueryState* states, const void* next) {
  constexpr int kVectors = ThisMachine::TileVectors(kQueries);
  constexpr size_t kBytes = Product(kVectors, kLanes, sizeof(Bf16));  // For each key.
  ReadAhead<CeilDiv(kBytes, kCacheLineBytes)> ahead(next, 0, kCacheLineBytes, kBytes);
  const auto weights = [&](int q) { return states[q].weights; };
  const size_t seen_by_all = std::max(begin, states[0].End(first));
  const size_t seen_by_any = states[kQueries - 1].End(first);
  HWY_UNROLL(1)
  for (int column = 0; column < padded_dim; column += kVectors * kLanes) {
    FloatTile<kQueries, kVectors> tile;
    Floats columns[kVectors];
    const auto load = [&](size_t key) HWY_ATTR {
      const uint32_t* words = pairs + key * (padded_dim / 2) + column / 2;
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        columns[v] = Decode<Format::kBf16>(hn::LoadU(kU32, words + Product(v / 2, kLanes)), v % 2);
      }
    };
    HWY_UNROLL(1)
    for (size_t key = begin; key < seen_by_all; ++key) {
      ahead.Fetch();
      load(key);
      tile.Add(weights, key, columns);
    }
    for (size_t key = seen_by_all; key < seen_by_any; ++key) {
      load(key);
      HWY_UNROLL(6)
      for (int q = 1; q < kQueries; ++q) {
        if (std::cmp_less(key, states[q].End(first))) tile.AddToRow(q, weights(q)[key], columns);
      }
    }
    ForEachSum<kQueries, kVectors>([&](int q, int v) HWY_ATTR {
      float* sum = &states[q].sums[column + v * kLanes];
      hn::Store(hn::Add(hn::Load(kF32, sum), tile.sums[q][v]), kF32, sum);
    });
  }
}

// Walks the pages once for `count` queries, which share each load. They end in the same page, in
// rising order.
template <int kQueries = kTileRows>
HWY_NOINLINE HWY_FLATTEN void WalkPages(const AttentionRow& row, int kv_head, int count,
                                        QueryState* states) {
  if constexpr (kQueries > 1) {
    if (count < kQueries) return WalkPages<kQueries - 1>(row, kv_head, count, states);
  }
  const int padded_dim = row.cache.padded_dim();
  const int keys = states[kQueries - 1].keys;
  const auto head_at = [&](int position) {
    return row.cache.Head(row.pages[position / kPageTokens], row.block.layer, kv_head);
  };
  HWY_ALIGN uint16_t widened[2 * kPageTokens * kMaxHeadDim];
  for (int first = 0; first < keys; first += kPageTokens) {
    const int begin = first == 0 ? row.block.first_key : 0;
    std::byte* stored = head_at(first);
    if (row.shape.fp8_cache) WidenHead(row.cache, stored, widened);
    const auto* head =
        static_cast<const uint32_t*>(row.shape.fp8_cache ? static_cast<void*>(widened) : stored);
    const uint32_t* values = head + row.cache.key_elements() / 2;
    ScoreKeys<kQueries>(head, states[kQueries - 1].End(first), row.shape.head_dim, states, values);
    HWY_UNROLL(1)
    for (int q = 0; q < kQueries; ++q) {
      states[q].Weigh(begin, states[q].End(first), row.shape.attention_scale, padded_dim);
    }
    AddValues<kQueries>(values, first, begin, padded_dim, states,
                        head_at(std::min(first + kPageTokens, keys - 1)));
  }
}

inline void Attend(const AttentionRun& run, int kv_head) {
  const AttentionRow& row = run.first;
  const int dim = row.shape.head_dim;
  const int group = row.shape.heads / row.shape.kv_heads;
  const int queries = run.rows * group;
  const int per_walk = CeilDiv(queries, CeilDiv(queries, kTileRows));
  const auto head_of = [&](int query, float* rows, size_t stride) {
    return rows + query / group * stride + Product(kv_head * group + query % group, dim);
  };
  QueryState states[kTileRows];
  for (int first = 0; first < queries; first += per_walk) {
    const int count = std::min(per_walk, queries - first);
    for (int q = 0; q < count; ++q) {
      states[q].Start(head_of(first + q, row.qkv, run.qkv_stride), dim, row.cache.padded_dim(),
                      row.position + (run.causal ? (first + q) / group : 0));
    }
    WalkPages(row, kv_head, count, states);
    for (int q = 0; q < count; ++q) {
      states[q].Finish(dim, head_of(first + q, run.out, run.out_stride));
    }
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
