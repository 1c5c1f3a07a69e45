#pragma once

#include <string_view>

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace waybill::jinja {

// Null if there is none.
const Builtin* FindFilter(std::string_view name);

// value | name(arguments). Throws TemplateError if there is no such filter.
Value ApplyFilter(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace waybill::jinja
