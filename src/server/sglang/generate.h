#pragma once

#include <string_view>

#include "server/generation/job.h"
#include "server/json/unknown_fields.h"
#include "server/served_model.h"

namespace waybill {

// Turns the body of SGLang's POST /generate into a job, or throws RequestError.
Job ReadSglangRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown);

}  // namespace waybill
