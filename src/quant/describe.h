#pragma once

#include <string>

#include "quant/scheme.h"

namespace waybill {

// Such as "int4 per group x e4m3 per token, rotated by 128".
std::string Describe(const Scheme& scheme);

}  // namespace waybill
