#pragma once

#include <vector>

#include "base/ids.h"

namespace waybill {

// The routes of one full page, as [kPageTokens][moe_layer][top_k]. It is held through
// std::shared_ptr<const RouteBlock>, by the page and by every trace that passes through it.
struct RouteBlock {
  std::vector<ExpertId> ids;
};

}  // namespace waybill
