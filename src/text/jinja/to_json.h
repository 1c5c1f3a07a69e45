#pragma once

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace waybill::jinja {

// The tojson filter of transformers, which is Python's json.dumps and escapes no HTML.
Value ToJson(const Value& value, const Arguments& arguments);

}  // namespace waybill::jinja
