// One draw, as device/sampling.h defines it. A token that is forbidden or cut has the value -inf.
#if defined(WAYBILL_CPU_SIMD_SAMPLE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_SAMPLE_INL_H_
#undef WAYBILL_CPU_SIMD_SAMPLE_INL_H_
#else
#define WAYBILL_CPU_SIMD_SAMPLE_INL_H_
#endif

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// One value for each token, or for each that is still a candidate.
struct TokenValues {
  HWY_INLINE Floats At(int i) const { return LoadAt(data, i, size, -kInfinity); }

  const float* data;
  int size;
};

// Copies those strictly between the bounds to `out`, in order. `out` may be their own array, and
// needs room for a vector more.
inline TokenValues Between(TokenValues values, float low, float high, float* out) {
  size_t count = 0;
  for (int i = 0; i < values.size; i += kLanes) {
    const Floats x = values.At(i);
    const auto inside = hn::And(hn::Gt(x, Splat(low)), hn::Lt(x, Splat(high)));
    count += hn::CompressStore(x, inside, kF32, out + count);
  }
  return {out, static_cast<int>(count)};
}

enum class Measure : uint8_t { kCount, kMass };

// The highest value such that those at or above it measure at least `wanted`, or -inf if the finite
// ones fall short. This is quickselect, so it takes linear time.
inline float Threshold(TokenValues values, Measure measure, double wanted, float* work) {
  float threshold = -kInfinity;
  double above = 0;  // The measure of what lies above every candidate.
  for (TokenValues left = Between(values, -kInfinity, kInfinity, work); left.size > 0;) {
    const float pivot = left.data[Mix32(left.size) % left.size];
    const double held = above + SumOf(left.size, [&](int i) HWY_ATTR {
                          const Floats x = left.At(i);
                          return hn::IfThenElseZero(hn::Ge(x, Splat(pivot)),
                                                    measure == Measure::kMass ? Exp(x) : Splat(1));
                        });
    if (held >= wanted) {
      threshold = pivot;
      left = Between(left, pivot, kInfinity, work);
    } else {
      above = held;
      left = Between(left, -kInfinity, pivot, work);
    }
  }
  return threshold;
}

// softmax(values / temperature)
class Distribution {
 public:
  Distribution(TokenValues values, float temperature)
      : values_(values), temperature_(temperature), largest_(MaxOf(values.data, values.size)) {
    total_ = SumOf(values.size, [&](int i) HWY_ATTR {
      return Exp(hn::Div(hn::Sub(values.At(i), Splat(largest_)), Splat(temperature)));
    });
    log_total_ = hn::GetLane(Log(Splat(static_cast<float>(total_))));
  }

  // Of all tokens, if the most likely has 1.
  double mass() const { return total_; }

  float Logprob(TokenId token) const {
    return (values_.data[token] - largest_) / temperature_ - log_total_;
  }

  int Rank(TokenId token) const {
    const Floats own = Splat(values_.data[token]);
    size_t rank = 1;
    for (int i = 0; i < values_.size; i += kLanes) {
      rank += hn::CountTrue(kF32, hn::Gt(values_.At(i), own));
    }
    return static_cast<int>(rank);
  }

  // Requires at least one, and no more than there are tokens.
  void ListMostLikely(std::span<TokenLogprob> tops, float* work) const {
    const Floats least =
        Splat(Threshold(values_, Measure::kCount, static_cast<double>(tops.size()), work));
    size_t count = 0;
    for (const bool ties : {false, true}) {
      for (int i = 0; i < values_.size && count < tops.size(); i += kLanes) {
        const Floats x = values_.At(i);
        uint64_t lanes = hn::BitsFromMask(kF32, ties ? hn::Eq(x, least) : hn::Gt(x, least));
        for (; lanes != 0 && count < tops.size(); lanes &= lanes - 1) {
          const TokenId token = i + std::countr_zero(lanes);
          tops[count++] = {token, values_.data[token]};
        }
      }
    }
    std::sort(tops.begin(), tops.end(), [](const TokenLogprob& a, const TokenLogprob& b) {
      return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
    });
    for (TokenLogprob& top : tops) top.logprob = Logprob(top.token);
  }

 private:
  TokenValues values_;
  float temperature_;
  float largest_;
  double total_;
  float log_total_;
};

// An extreme penalty or bias saturates, since +inf would make NaN of the softmax.
inline void ApplyEdits(std::span<const LogitEdit> edits, float* values) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (const LogitEdit& edit : edits) {
    const float z = values[edit.token];
    const float penalized = z > 0 ? z / edit.penalty : z * edit.penalty;
    values[edit.token] = std::min(std::clamp(penalized, -kLargest, kLargest) + edit.bias, kLargest);
  }
}

// From the edited logits to t, in place.
inline void TemperAndCut(const Draw& draw, float largest, float* values, int size, float* work) {
  const TokenValues t = {values, size};
  const auto cut_below = [&](float least) HWY_ATTR {
    for (int i = 0; i < size; i += kLanes) {
      const Floats x = t.At(i);
      StoreAt(hn::IfThenElse(hn::Lt(x, Splat(least)), Splat(-kInfinity), x), values, i, size);
    }
  };
  for (int i = 0; i < size; i += kLanes) {
    StoreAt(hn::Div(hn::Sub(t.At(i), Splat(largest)), Splat(draw.temperature)), values, i, size);
  }
  if (draw.top_k > 0 && draw.top_k < size) {
    cut_below(Threshold(t, Measure::kCount, draw.top_k, work));
  }
  if (draw.top_p < 1) {
    cut_below(Threshold(t, Measure::kMass, draw.top_p * Distribution(t, 1).mass(), work));
  }
  if (draw.min_p > 0) cut_below(std::min(hn::GetLane(Log(Splat(draw.min_p))), 0.0f));
}

// UnitInterval() of each token's word.
HWY_INLINE Floats Uniforms(uint64_t key, TokenId first) {
  const Words words = RandomWords(key, hn::Iota(kU32, first));
  const Floats whole = hn::ConvertTo(kF32, hn::BitCast(kI32, hn::ShiftRight<1>(words)));
  return hn::Min(hn::Mul(hn::Add(whole, Splat(0.5f)), Splat(0x1p-31f)), Splat(1 - 0x1p-24f));
}

// Few tokens can pass the best so far, and only those need the logarithms of their noise.
inline TokenId NoisyArgMax(TokenValues t, uint64_t noise_key) {
  // The noise lies between -2.9 and 22.2, and the largest t is 0.
  constexpr float kHopeless = -26;
  float best = -kInfinity;
  TokenId token = 0;
  for (int i = 0; i < t.size; i += kLanes) {
    const Floats x = t.At(i);
    if (hn::AllTrue(kF32, hn::Lt(x, Splat(kHopeless)))) continue;
    const Floats v = Uniforms(noise_key, i);
    if (hn::AllTrue(kF32, hn::Lt(hn::Add(x, MostGumbelNoise(v)), Splat(best)))) continue;
    const Floats noisy = hn::Add(x, GumbelNoise(v));
    const float largest = hn::ReduceMax(kF32, noisy);
    if (!(largest > best)) continue;
    best = largest;
    token = i + static_cast<int>(hn::FindKnownFirstTrue(kF32, hn::Eq(noisy, Splat(largest))));
  }
  return token;
}

inline void WriteKeptSet(TokenValues values, uint32_t* words) {
  std::fill_n(words, KeptSetWords(values.size), 0);
  for (int i = 0; i < values.size; i += kLanes) {
    words[i / 32] |= hn::BitsFromMask(kF32, hn::Gt(values.At(i), Splat(-kInfinity))) << i % 32;
  }
}

inline DrawResult DrawToken(const DrawTask& task) {
  const Draw& draw = task.draw;
  const int size = static_cast<int>(task.logits.size());
  const TokenValues logits = {task.logits.data(), size};
  if (!IsFinite(PeakOf(logits.data, size))) return {};

  float* edited = task.work;
  float* work = task.work + size;
  std::copy_n(logits.data, size, edited);
  ApplyEdits(task.edits, edited);
  const float largest = MaxOf(edited, size);
  if (largest == -kInfinity) return {};

  const bool greedy = draw.temperature == 0;
  if (!greedy) TemperAndCut(draw, largest, edited, size, work);
  const TokenValues processed = {edited, size};
  if (task.kept_set != nullptr) WriteKeptSet(processed, task.kept_set);
  TokenId token = draw.forced;
  if (token == kNoToken) {
    token = greedy ? ArgMax(edited, size) : NoisyArgMax(processed, draw.noise_key);
  }

  const Distribution reported(
      draw.mode == LogprobMode::kProcessed ? processed : logits,
      draw.mode == LogprobMode::kTempered && !greedy ? draw.temperature : 1);
  if (!task.tops.empty()) reported.ListMostLikely(task.tops, work);
  for (size_t i = 0; i < task.probes.size(); ++i) {
    task.probe_logprobs[i] = reported.Logprob(task.probes[i]);
  }
  return {token, reported.Logprob(token), reported.Rank(token)};
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
