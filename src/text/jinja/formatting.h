// Python's two ways to fill values into a string.
#pragma once

#include <string>
#include <string_view>

#include "text/jinja/arguments.h"
#include "text/jinja/value.h"

namespace waybill::jinja {

// format % values
std::string FormatPercent(std::string_view format, const Value& values);

// format.format(...), with fields that are a number, a name or empty.
std::string FormatBraces(std::string_view format, const Arguments& arguments);

}  // namespace waybill::jinja
