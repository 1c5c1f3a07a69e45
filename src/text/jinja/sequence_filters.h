#pragma once

#include <span>

#include "text/jinja/arguments.h"

namespace waybill::jinja {

// The filters that look at a value's elements.
std::span<const Builtin> SequenceFilters();

}  // namespace waybill::jinja
