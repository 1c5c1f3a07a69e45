// How a token is drawn from a row of logits z. A draw depends on nothing but its own fields and z.
//
//   1. Edits: e = (z > 0 ? z / penalty : z * penalty) + bias.
//   2. At temperature 0 the token is the largest e (the lowest id, on ties), and nothing is cut.
//   3. Otherwise t = (e - max e) / temperature, and three cuts follow in turn, each of which keeps
//      the ties of the last token that it keeps: the top_k largest; the fewest largest that hold
//      top_p of the mass that is left; those with at least min_p of the largest's mass.
//   4. The token is the kept one with the largest t + Gumbel noise (the lowest id, on ties).
#pragma once

#include <cstdint>

#include "base/hash.h"
#include "base/ids.h"

namespace waybill {

// The distribution that log-probabilities are taken from.
enum class LogprobMode : uint8_t {
  kRaw,        // softmax(z)
  kTempered,   // softmax(z / temperature), or softmax(z) at temperature 0
  kProcessed,  // What the token was drawn from; softmax(e) at temperature 0. Cut tokens have -inf.
};

// A draw has at most one edit for each token.
struct LogitEdit {
  TokenId token = 0;
  float penalty = 1;
  float bias = 0;  // -inf forbids the token.
};

// A stretch of one of the step's lists.
struct Slice {
  int32_t first = 0;
  int32_t count = 0;
};

struct Draw {
  int32_t row = 0;            // Of the step. Several draws may share one.
  TokenId forced = kNoToken;  // Scores this token and draws none, as for a prompt.
  uint64_t noise_key = 0;     // From NoiseKey().
  float temperature = 0;
  int32_t top_k = 0;  // 0 is off.
  float top_p = 1;
  float min_p = 0;
  LogprobMode mode = LogprobMode::kRaw;
  Slice edits;            // In Step::edits.
  Slice tops;             // Where in StepResult::tops its most likely tokens go.
  Slice probes;           // In Step::probes and StepResult::probes.
  int32_t kept_set = -1;  // Which of StepResult::kept_sets it fills, if any.
};

struct DrawResult {
  // kNoToken if a logit is not finite or every token is forbidden. The rest is then unspecified.
  TokenId token = kNoToken;
  float logprob = 0;
  int32_t rank = 0;  // One more than the number of tokens that are more likely, in that mode.
};

constexpr uint64_t NoiseStream(uint64_t seed, int sample_index) {
  return DeriveKey(seed, sample_index);
}

// `position` is that of the token to be drawn, so a draft and its verification share their noise.
constexpr uint64_t NoiseKey(uint64_t seed, int sample_index, int position) {
  return DeriveKey(NoiseStream(seed, sample_index), position);
}

// A uniform v in (0, 1) from RandomWord(noise_key, token). The noise is -log(-log1p(-v)): large
// noise comes from small v, where floats are dense, so rare tokens keep their true chance.
constexpr float UnitInterval(uint32_t word) {
  const float v = (static_cast<float>(word >> 1) + 0.5f) * 0x1p-31f;
  return v < 1 ? v : 1 - 0x1p-24f;
}

}  // namespace waybill
