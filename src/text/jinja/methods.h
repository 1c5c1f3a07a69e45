#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace waybill::jinja {

// The method of a string, list or dictionary, bound to `self`. Empty if it has none of that name;
// undefined if the method would change `self`, which transformers forbids.
std::optional<Value> FindMethod(const Value& self, std::string_view name);

}  // namespace waybill::jinja
