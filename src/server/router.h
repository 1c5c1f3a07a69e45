#pragma once

#include <string>
#include <thread>

#include "server/server.h"

namespace waybill {

// Registers the server at `own_url` with --router-url. The thread tries until the router takes it,
// or until the thread is destroyed.
std::jthread RegisterWithRouter(const ServerOptions& options, std::string own_url);

}  // namespace waybill
