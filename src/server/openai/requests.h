// Each function turns a request's body into a job, or throws RequestError.
#pragma once

#include <string_view>

#include "server/generation/job.h"
#include "server/json/unknown_fields.h"
#include "server/served_model.h"

namespace waybill {

Job ReadChatRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown);
Job ReadCompletionRequest(std::string_view body, const ServedModel& model, UnknownFields& unknown);

}  // namespace waybill
