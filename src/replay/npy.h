#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "replay/layout.h"

namespace waybill {

// What numpy.save() writes before the bytes of a row-major array of three dimensions.
std::string NpyHeader(std::span<const size_t, 3> shape, const IdType& type);

}  // namespace waybill
