// From the flags about ranks and nodes, in any server's spelling, to what this launcher starts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"

namespace waybill {

// As given. The other flags about ranks go straight into ParallelOptions.
struct RankFlags {
  std::optional<int> data_parallel_size, ep_size;
  std::vector<std::string> ips;
  std::optional<int> nodes, node_rank, rendezvous_port;
  double rank_timeout = 30;

  // Those of multi_api_server.
  std::optional<int> servers;
  std::vector<int> ports, metrics_ports;
};

// The launcher starts ParallelOptions::local_ranks ranks.
struct Launch {
  int first_rank = 0;
  std::string host = "127.0.0.1";  // Of the rendezvous.
  int port = 0;
};

// For SGLang's --dist-init-addr HOST:PORT. Throws ConfigError.
void SetRendezvous(RankFlags& flags, const std::string& address);

// Completes `parallel`. Throws ConfigError if the flags contradict each other.
Launch PlanLaunch(const RankFlags& flags, ParallelOptions& parallel);

}  // namespace waybill
