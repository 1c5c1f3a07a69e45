// Python's str() and repr(). Both throw TemplateError for a value that Python shows as an address.
#pragma once

#include <string>

#include "text/jinja/value.h"

namespace waybill::jinja {

std::string Str(const Value& value);
std::string Repr(const Value& value);

// The \x, \u or \U escape.
std::string EscapeCharacter(char32_t character);

}  // namespace waybill::jinja
