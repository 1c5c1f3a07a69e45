#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace waybill::jinja {

// Throws TemplateError, which names the line.
Body Parse(std::string_view source);

}  // namespace waybill::jinja
