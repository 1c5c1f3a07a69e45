// How far a half-layer may be from its plain formula.
//
// Sums in fp32 err by about 1e-6, which matters only where it tips a rounding that follows. Tipping
// is rare but costs a whole step of the format, so two things are bounded. The median row shows
// that values are rounded where they should be. The worst row shows that none went astray, which
// would give an error near 1.
#pragma once

#include "closeness.h"
#include "quant/scheme.h"
#include "support/backends.h"

namespace waybill {

// One more or one fewer rounding to bf16 moves every row by 1.7e-3 or more.
constexpr double kMedianWhenRoundingAlike = 1.5e-3;

// One step in the largest of 48 inputs, which carries up to half of the output: at most 2^-7 of it
// in bf16, where SwiGLU can double it, and 2^-3 in e4m3. In int8 a tipped peak moves the scale.
constexpr double WorstRow(Element activation) {
  if (activation == Element::kBf16) return 0.012;
  return activation == Element::kInt8 ? 0.025 : 0.08;
}

// Hopper's FP8 sums err by 1e-4. That tips one in twenty bf16 results, and they tip e4m3 codes of
// the next input, for a median near 5e-3. Codes made with another scale would give 3.7e-2.
constexpr Tolerance MlpTolerance(Backend backend, const Scheme& scheme) {
  const bool narrow_sums = backend == Backend::kCuda && scheme.activation == Element::kE4m3;
  return {narrow_sums ? 0.02 : kMedianWhenRoundingAlike, WorstRow(scheme.activation)};
}

// Hopper also rounds the softmax's terms to bf16, relative to a level that the formula
// does not model. That is one more rounding, and it tips the two that follow.
constexpr Tolerance AttentionTolerance(Backend backend, const Scheme& scheme) {
  if (backend == Backend::kCpu) return MlpTolerance(backend, scheme);
  return {scheme.activation == Element::kBf16 ? 0.005 : 0.03, WorstRow(scheme.activation)};
}

// A draft's residual cannot be read, so its errors pile up. Once one rounding has tipped, those
// after it go their own way: a dozen in each of five drafts, at 1.7e-3 each, make 1.3e-2.
constexpr Tolerance kDraftChainTolerance = {.median = 0.013, .worst = 0.04};

// Logits are not rounded, so only a tipped input shows.
constexpr Tolerance kLogitTolerance = {.median = 1e-5, .worst = 4e-3};

}  // namespace waybill
