// The routes by which trainers steer the server. Each dialect only translates to the engine's
// commands.
#pragma once

#include <span>

#include "server/routes.h"

namespace waybill {

std::span<const Route> InfoRoutes();
std::span<const Route> WeightRoutes();  // waybill's own.
std::span<const Route> SglangControlRoutes();
std::span<const Route> VllmControlRoutes();  // With those that prime-rl adds.
std::span<const Route> FastDeployControlRoutes();

}  // namespace waybill
