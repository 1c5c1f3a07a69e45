// The fields that the dialects have in common. Ranges that concern sampling are the engine's to
// check. Every function throws RequestError.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/generation/job.h"
#include "server/json/fields.h"
#include "server/served_model.h"

namespace waybill {

constexpr size_t kMaxBatch = 8192;

// What the dialects spell differently.
struct SettingNames {
  std::string_view max_tokens = "max_tokens";
  std::string_view min_tokens = "min_tokens";
  std::string_view seed = "seed";
};

// An item that has `n`, its sampling, its stop conditions and whether its text keeps the stop. What
// the fields leave unset keeps its value from `defaults`.
JobItem ReadSettings(JsonObject& fields, const SamplingParams& defaults, const ServedModel& model,
                     const SettingNames& names = {});

// Sets the item's id, which is random if `id` is blank, and the name of its stored traces.
void ReadNames(const JsonField& id, const JsonField& user, std::string_view random_prefix,
               JobItem& item);

std::string ReadCacheSalt(const JsonField& field);

// What SGLang's log-probabilities mean, given the `custom_params` among `fields`.
LogprobOptions ReadSglangLogprobs(JsonObject& fields);

// What vLLM's and FastDeploy's mean under the server's flags.
LogprobOptions LogprobsByFlags(const ServedModel& model);

// The first row of a trace that is to be returned, under either of its names.
JsonField TraceStartField(JsonObject& fields);

// Whether `return_routed_experts` is set. It is refused if the server records no routes.
bool AsksForTrace(JsonObject& fields, const ServedModel& model);

// Gives the item its prompt, which came from `source`, and the first row of its returned trace.
// Requires that the item has its settings.
void SetPrompt(std::vector<TokenId> prompt, const JsonField& source, const JsonField& trace_start,
               const ServedModel& model, JobItem& item);

// Throws NotFoundError for the name of another model.
void CheckModelName(const JsonField& field, const ServedModel& model);

// Refuses the features of other servers that would change a result if they were ignored.
void RefuseUnsupported(JsonObject& fields);

std::string RandomId(std::string_view prefix);

}  // namespace waybill
