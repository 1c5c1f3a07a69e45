// Both throw TemplateError for what is malformed or beyond limits.h.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "text/jinja/value.h"

namespace waybill::jinja {

Value FromJson(const nlohmann::ordered_json& json);

// Linear in the text, which parsing it into an ordered_json would not be.
Value ParseJson(std::string_view text);

}  // namespace waybill::jinja
