#pragma once

#include <string>

#include "cli/rank_flags.h"
#include "server/server.h"

namespace waybill {

// As Serve(), with a process for each rank of this node. Rank 0 has the one port, unless the flags
// give each rank its own. Returns once the group has stopped, and throws Error if it has failed.
void ServeRanks(const ServerOptions& server, const EngineOptions& engine, const RankFlags& flags,
                const Launch& launch, const std::string& version);

}  // namespace waybill
