// The fields that the dialects have in common. Ranges that concern sampling are the engine's to
// check. Every function throws RequestError.
#pragma once

#include <cstddef>

#include "scheduler/request.h"
#include "server/json/fields.h"

namespace waybill {

constexpr size_t kMaxBatch = 8192;

// What a request leaves unset keeps its value from `defaults`.
SamplingParams ReadSampling(JsonObject& fields, SamplingParams defaults, int vocabulary);

StopConditions ReadStopConditions(JsonObject& fields, int vocabulary);

// Whether the text keeps the stop string or stop token.
bool ReadIncludeStop(JsonObject& fields);

// Refuses the features of other servers that would change a result if they were ignored.
void RefuseUnsupported(JsonObject& fields);

}  // namespace waybill
