#pragma once

#include <cstdint>
#include <vector>

#include "scheduler/prompt_images.h"
#include "scheduler/request.h"
#include "scheduler/stop_strings.h"

namespace waybill {

// What the model and the engine's options allow.
struct RequestRules {
  int vocabulary = 0;
  int context = 0;
  int max_logprobs = 0;
  std::vector<TokenId> eos_tokens;
  bool has_tokenizer = false;
  bool records_routes = false;
  ImageTokens image_tokens;
  int image_cells = 0;  // The most in one image. 0 for a text model.
};

// A valid request in normal form:
// - the seed is set, and a greedy request has temperature 0 and no cuts; top_k is 0 when off;
// - max_tokens is set and fits the context, and prompt_start is set, at most to the prompt's size;
// - stop.token_ids is sorted and holds the end tokens that count, and stop.strings has moved out;
// - no top list is longer than the vocabulary, and kept_sets is set only if something is cut;
// - the images have moved out.
struct CheckedRequest : Request {
  StopStrings stop_strings;
  PromptImages placed_images;
};

// `spare_seed` serves a request that has none. Throws RequestError.
CheckedRequest CheckRequest(Request request, const RequestRules& rules, uint64_t spare_seed);

}  // namespace waybill
