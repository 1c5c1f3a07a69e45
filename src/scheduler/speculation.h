#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/ids.h"

namespace waybill {

constexpr int kMaxNgram = 64;

// Guesses the tokens after a choice's `tokens`. It is called on the step thread, and must return
// ids of the vocabulary.
using Proposer = std::function<std::vector<TokenId>(std::span<const TokenId> tokens, int choice)>;

// None of this has a say in a token, a log-probability or a route.
struct SpeculationOptions {
  int drafts = 0;        // The most that a step verifies for one choice. 0 is off.
  int model_drafts = 0;  // Of those, the draft layer's. The rest are looked up by n-gram.
  int min_ngram = 2;
  int max_ngram = 5;
  bool adaptive = true;  // Drafts less, or not at all, where that is faster.
  Proposer proposer;     // If set, its drafts are verified in place of both kinds.

  bool uses_draft_layer() const { return model_drafts > 0; }
};

}  // namespace waybill
