// The parts that several dialects' replies have in common. Each writes a key and its value.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "replay/encoding.h"
#include "server/generation/job.h"
#include "server/json/writer.h"
#include "server/served_model.h"

namespace waybill {

// OpenAI's word for it, or null.
void WriteFinishReason(JsonWriter& json, const std::optional<Finish>& finish);

void WriteUsage(JsonWriter& json, const Results& results);

void WriteWeightVersions(JsonWriter& json, const ChoiceResult& choice);

void WriteIds(JsonWriter& json, std::string_view key, std::span<const ScoredToken> tokens);

// "routed_experts": the choice's trace, or null if it has none. Throws as EncodeTrace() does.
void WriteTrace(JsonWriter& json, const Results& results, int choice, const ServedModel& model,
                TraceEncoding encoding);

// "sampling_mask": the kept set of each token, or null if the request keeps every token.
void WriteSamplingMask(JsonWriter& json, const Request& request,
                       std::span<const ScoredToken> tokens, const ServedModel& model);

// Whether a draw of this request can leave some token out.
bool CutsTokens(const Request& request, const ServedModel& model);

// The tokens that `scored` was drawn from. Requires a request that cuts tokens and keeps the sets.
std::span<const TokenId> KeptSet(const ScoredToken& scored);

// JSON has no infinity, so -9999 is the lowest value.
double Floored(float logprob);

}  // namespace waybill
