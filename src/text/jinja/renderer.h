#pragma once

#include <string>

#include "text/jinja/dict.h"
#include "text/jinja/syntax.h"

namespace waybill::jinja {

// Leaves `body` as it is, so several threads may render one. Throws TemplateError, which names the
// line; whatever else a function among the variables throws passes through.
std::string Render(const Body& body, const Dict& variables);

}  // namespace waybill::jinja
