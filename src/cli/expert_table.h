#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/ids.h"

namespace waybill {

struct TokenRoutes {
  std::string_view bytes;
  std::span<const ExpertId> experts;  // [moe_layer][top_k]
};

// A row for each token and a column for each MoE layer, headed by its entry in `layers`. Layers
// that do not fit in 100 columns continue in further tables.
std::string ExpertTable(std::span<const TokenRoutes> tokens, std::span<const int> layers,
                        int experts, int top_k);

}  // namespace waybill
