#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "replay/config.h"
#include "replay/trace.h"

namespace waybill {

// Output tokens [start, end), counted from the end of the prompt, were sampled under `version`.
struct WeightVersionSpan {
  std::string version;
  int start = 0;
  int end = 0;
};

// One finished choice of a request, as the server hands it to the TraceWriter.
struct Rollout {
  std::string id;  // The request's `user`, else its request id. Has passed CheckRolloutId().
  int choice = 0;
  std::vector<TokenId> tokens;  // The prompt, then the output.
  int prompt_tokens = 0;
  std::vector<WeightVersionSpan> weight_versions;
  Trace trace;  // A row for each token but the last.
};

// Throws RequestError, naming `field`, unless `id` is safe as a file name and as a key and, under
// only_last_turn, ends in ":<turn>:<segment>". Call it before doing any work for the request.
void CheckRolloutId(const ReplayConfig& config, std::string_view field, std::string_view id);

// Throws Error, naming the first bad cell, unless each holds what `shape` says. `rows` begin with
// that of the token at `first_position`.
void CheckRows(const Trace& rows, size_t first_position, const RoutingShape& shape);

// Where a store keeps a choice: "<id>" for the first, "<id>@<choice>" for the others.
std::string StoreKey(std::string_view id, int choice);

// "x:2:1:0" for "x:2:2:0". Empty for turn 0, and for an id without a turn and a segment.
std::optional<std::string> PreviousTurnId(std::string_view id);

}  // namespace waybill
