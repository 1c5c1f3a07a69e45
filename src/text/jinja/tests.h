#pragma once

#include <string_view>

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace waybill::jinja {

// value is name(arguments). Throws TemplateError if there is no such test.
bool ApplyTest(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace waybill::jinja
