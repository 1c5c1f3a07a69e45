#pragma once

#include <string_view>

#include "server/generation/job.h"
#include "server/json/unknown_fields.h"
#include "server/served_model.h"

namespace waybill {

// Turns the body of vLLM's POST /inference/v1/generate into a job, or throws RequestError.
Job ReadVllmRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown);

}  // namespace waybill
