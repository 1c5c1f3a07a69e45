#pragma once

#include <string>
#include <utility>
#include <vector>

#include "replay/config.h"
#include "replay/rollout.h"

namespace waybill {

// Three layers, of which the first is dense.
inline RoutingShape SmallShape() {
  return {.layers = 3, .moe_layers = {1, 2}, .experts = 8, .top_k = 2, .max_model_len = 5};
}

// A rollout of `shape` with these routes, and tokens 1, 2, 3 and so on.
inline Rollout MakeRollout(std::string id, const std::vector<ExpertId>& routes = {3, 1, 4, 5},
                           const RoutingShape& shape = SmallShape()) {
  Rollout rollout{.id = std::move(id),
                  .prompt_tokens = 1,
                  .trace = Trace(shape.moe_layers.size(), shape.top_k)};
  rollout.trace.Append(routes);
  for (size_t i = 0; i <= rollout.trace.rows(); ++i) rollout.tokens.push_back(i + 1);
  return rollout;
}

}  // namespace waybill
