#pragma once

#include "server/generation/job.h"
#include "server/json/writer.h"
#include "server/served_model.h"

namespace waybill {

// Writes "meta_info": SGLang's account of one choice, from its start until now. With `token_texts`,
// the third value of each [logprob, id, text] is not null. Throws as EncodeTrace() does.
void WriteMetaInfo(JsonWriter& json, const Results& results, int index, const ServedModel& model,
                   bool token_texts = false);

}  // namespace waybill
