// Chooses a row's experts, and sums what they give.
#if defined(WAYBILL_CPU_SIMD_EXPERTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WAYBILL_CPU_SIMD_EXPERTS_INL_H_
#undef WAYBILL_CPU_SIMD_EXPERTS_INL_H_
#else
#define WAYBILL_CPU_SIMD_EXPERTS_INL_H_
#endif

#include "cpu/simd/math-inl.h"
#include "quant/combine_tree.h"

HWY_BEFORE_NAMESPACE();
namespace waybill::cpu::HWY_NAMESPACE {

// Ranks candidates by integer keys, which leave room below -inf for those that rank lower still.
class Ranking {
 public:
  Ranking(const float* values, int size) : size_(size) {
    for (int i = 0; i < size; i += kLanes) {
      const Floats x = hn::Add(LoadAt(values, i, size), Splat(0));  // Makes -0 equal to 0.
      const Ints bits = hn::BitCast(kI32, x);
      Ints keys = hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), hn::Set(kI32, 0x7fffffff)));
      keys = hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(x)), hn::Set(kI32, kNan), keys);
      keys = hn::IfThenElse(hn::FirstN(kI32, size - i), keys, hn::Set(kI32, kTaken));
      hn::Store(keys, kI32, keys_ + i);
    }
  }

  void Exclude(int first, int count) { std::fill_n(keys_ + first, count, kExcluded); }

  // The best that is left: the first, on ties. Requires that one is.
  int Take() {
    Ints best = hn::Set(kI32, kTaken);
    for (int i = 0; i < size_; i += kLanes) best = hn::Max(best, hn::Load(kI32, keys_ + i));
    best = hn::MaxOfLanes(kI32, best);
    for (int i = 0;; i += kLanes) {
      const intptr_t lane = hn::FindFirstTrue(kI32, hn::Eq(hn::Load(kI32, keys_ + i), best));
      if (lane < 0) continue;
      keys_[i + lane] = kTaken;
      return i + static_cast<int>(lane);
    }
  }

 private:
  static constexpr int32_t kTaken = std::numeric_limits<int32_t>::min();
  static constexpr int32_t kExcluded = kTaken + 1;
  static constexpr int32_t kNan = kTaken + 2;

  HWY_ALIGN int32_t keys_[kMaxExperts];
  int size_;
};

inline void GateScores(Gate gate, const float* logits, int size, float* scores) {
  if (gate == Gate::kSigmoid) {
    for (int i = 0; i < size; i += kLanes) {
      hn::StoreU(Sigmoid(LoadAt(logits, i, size)), kF32, scores + i);
    }
    return;
  }
  const Floats largest = Splat(MaxOf(logits, size));
  const auto total = static_cast<float>(SumOf(size, [&](int i) HWY_ATTR {
    const Floats mass = Exp(hn::Sub(LoadAt(logits, i, size, -kInfinity), largest));
    hn::StoreU(mass, kF32, scores + i);
    return mass;
  }));
  for (int i = 0; i < size; i += kLanes) {
    hn::StoreU(hn::Div(hn::LoadU(kF32, scores + i), Splat(total)), kF32, scores + i);
  }
}

inline void ExcludeWorstRuns(const Router& router, const float* biased, int experts,
                             Ranking& ranking) {
  const int length = experts / router.runs;
  float run_scores[kMaxExperts];
  for (int run = 0; run < router.runs; ++run) {
    const float* values = biased + Product(run, length);
    Ranking within(values, length);
    run_scores[run] = values[within.Take()];
    if (length > 1) run_scores[run] += values[within.Take()];
  }
  Ranking runs(run_scores, router.runs);
  for (int place = 0; place < router.runs; ++place) {
    const int run = runs.Take();
    if (place >= router.kept_runs) ranking.Exclude(run * length, length);
  }
}

inline void ChooseExperts(const Router& router, std::span<const float> logits,
                          std::span<ExpertId> ids, float* weights) {
  const int experts = static_cast<int>(logits.size());
  float scores[kMaxExperts];
  float biased[kMaxExperts];
  GateScores(router.gate, logits.data(), experts, scores);
  for (int i = 0; i < experts; i += kLanes) {
    const Floats bias = LoadAt(router.bias.data, i, router.bias ? experts : 0);
    hn::StoreU(hn::Add(hn::LoadU(kF32, scores + i), bias), kF32, biased + i);
  }
  Ranking ranking(router.bias ? biased : logits.data(), experts);
  if (router.kept_runs < router.runs) ExcludeWorstRuns(router, biased, experts, ranking);
  float sum = 0;
  for (ExpertId& id : ids) {
    id = ranking.Take();
    sum += scores[id];
  }
  const float divisor = router.normalize ? std::max(sum, router.least_sum) : 1;
  for (const ExpertId id : ids) *weights++ = router.scale * (scores[id] / divisor);
}

// The vector at element `i` of the terms' sum.
HWY_INLINE Floats SumAt(const Terms& terms, const CombinePlan& plan, int i, int size) {
  Floats sums[kMaxTopK];
  for (int term = 0; term < terms.count; ++term) {
    const void* row = terms.rows[term];
    sums[term] = terms.packed
                     ? FromBf16(hn::LoadN(kU16, static_cast<const uint16_t*>(row) + i, size - i))
                     : LoadAt(static_cast<const float*>(row), i, size);
  }
  for (int step = 0; step + 1 < terms.count; ++step) {
    sums[plan.into[step]] = RoundBf16(hn::Add(sums[plan.into[step]], sums[plan.from[step]]));
  }
  return sums[plan.result];
}

inline void Combine(const DecoderShape& shape, const Terms& terms, const float* shared,
                    float* residual) {
  const int size = shape.hidden;
  const CombinePlan plan = PlanCombine(terms.ids.data(), terms.count, shape.experts);
  for (int i = 0; i < size; i += kLanes) {
    Floats y = SumAt(terms, plan, i, size);
    if (shared != nullptr) y = hn::Add(y, LoadAt(shared, i, size));
    StoreAt(hn::MulAdd(Splat(shape.residual_scale), y, LoadAt(residual, i, size)), residual, i,
            size);
  }
}

inline void PreSum(const DecoderShape& shape, const Terms& terms, Bf16* out) {
  const int size = shape.hidden;
  const CombinePlan plan = PlanCombine(terms.ids.data(), terms.count, shape.experts);
  for (int i = 0; i < size; i += kLanes) {
    const Words bits = hn::ShiftRight<16>(BitsOf(SumAt(terms, plan, i, size)));
    hn::StoreN(hn::TruncateTo(kU16, bits), kU16, reinterpret_cast<uint16_t*>(out) + i, size - i);
  }
}

}  // namespace waybill::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
