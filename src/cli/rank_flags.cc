#include "cli/rank_flags.h"

#include <fmt/format.h>

#include <charconv>

#include "base/errors.h"
#include "parallel/group/socket.h"

namespace waybill {
namespace {

// Below the range from which Linux picks free ports.
constexpr int kDefaultRendezvousPort = 29600;

void SettleRanks(const RankFlags& flags, ParallelOptions& parallel) {
  const int ep_size = flags.ep_size.value_or(1);
  const int servers = static_cast<int>(flags.ports.size());
  parallel.ranks = flags.data_parallel_size.value_or(ep_size > 1 ? ep_size : std::max(servers, 1));
  if (ep_size > 1 && ep_size != parallel.ranks) {
    throw ConfigError(fmt::format(
        "--ep-size is {} and --data-parallel-size {}, but experts are spread over all ranks; make "
        "them equal",
        ep_size, parallel.ranks));
  }
  parallel.expert_parallel |= ep_size > 1;
  if (parallel.expert_parallel || (!parallel.two_stage && parallel.expert_placement.empty()))
    return;
  throw ConfigError(
      fmt::format("{} needs --enable-expert-parallel; add that, or leave it out",
                  parallel.two_stage ? "--use-internode-ll-two-stage" : "--expert-placement"));
}

// A single address names only the rendezvous.
int SettleNodes(const RankFlags& flags, ParallelOptions& parallel) {
  const int listed = static_cast<int>(flags.ips.size());
  if (listed > 1 && flags.nodes.value_or(listed) != listed) {
    throw ConfigError(fmt::format("--nnodes is {}, but --ips lists {} nodes; leave --nnodes out",
                                  *flags.nodes, listed));
  }
  const std::optional<int> named = listed > 1 ? listed : flags.nodes;
  const int per_node = parallel.ranks_per_node.value_or(parallel.ranks / named.value_or(1));
  const int nodes = named.value_or(std::max(parallel.ranks / per_node, 1));
  if (nodes * per_node != parallel.ranks) {
    throw ConfigError(fmt::format(
        "--data-parallel-size is {}, but {} nodes of {} ranks make {}; change it, --ips or "
        "--ranks-per-node",
        parallel.ranks, nodes, per_node, nodes * per_node));
  }
  parallel.ranks_per_node = per_node;
  return nodes;
}

// Empty if this launcher plays every node.
std::optional<int> OwnNode(const RankFlags& flags) {
  if (flags.node_rank) return flags.node_rank;
  if (flags.ips.size() <= 1) return flags.nodes ? std::optional(0) : std::nullopt;
  std::vector<int> own;
  for (int node = 0; node < std::ssize(flags.ips); ++node) {
    if (IsOwnAddress(flags.ips[node])) own.push_back(node);
  }
  if (own.size() == 1) return own[0];
  throw ConfigError(
      fmt::format("{} of --ips are this host's; say which node it is with --node-rank",
                  own.empty() ? "none" : "several"));
}

void CheckServers(const RankFlags& flags, int local_ranks) {
  if (flags.ports.empty()) return;
  const auto check = [local_ranks](const char* flag, int count) {
    if (count == local_ranks) return;
    throw ConfigError(
        fmt::format("{} counts {}, but this node runs {} ranks and each is a server; change it or "
                    "--data-parallel-size",
                    flag, count, local_ranks));
  };
  if (flags.servers) check("--num-servers", *flags.servers);
  check("--ports", std::ssize(flags.ports));
  if (!flags.metrics_ports.empty()) check("--metrics-ports", std::ssize(flags.metrics_ports));
}

}  // namespace

void SetRendezvous(RankFlags& flags, const std::string& address) {
  const size_t colon = address.rfind(':');
  const char* end = address.data() + address.size();
  uint16_t port = 0;
  if (colon == std::string::npos || colon == 0 ||
      std::from_chars(&address[colon + 1], end, port).ptr != end || port == 0) {
    throw ConfigError(fmt::format("--dist-init-addr is {:?}; use HOST:PORT", address));
  }
  const bool bracketed = address.starts_with('[') && address[colon - 1] == ']';
  flags.ips = {bracketed ? address.substr(1, colon - 2) : address.substr(0, colon)};
  flags.rendezvous_port = port;
}

Launch PlanLaunch(const RankFlags& flags, ParallelOptions& parallel) {
  if (!(flags.rank_timeout >= 1 && flags.rank_timeout <= 1e6)) {
    throw ConfigError(
        fmt::format("--rank-timeout is {}; use 1 to 1000000 seconds", flags.rank_timeout));
  }
  SettleRanks(flags, parallel);
  const int nodes = SettleNodes(flags, parallel);
  const std::optional<int> node = OwnNode(flags);
  if (node >= nodes) {
    throw ConfigError(
        fmt::format("--node-rank is {}, but must be below the number of nodes, {}; see --ips and "
                    "--ranks-per-node",
                    *node, nodes));
  }
  parallel.local_ranks = node ? *parallel.ranks_per_node : parallel.ranks;
  CheckServers(flags, parallel.local_ranks);

  const bool alone = parallel.local_ranks == parallel.ranks;
  Launch launch{.first_rank = node.value_or(0) * parallel.local_ranks,
                .port = flags.rendezvous_port.value_or(alone ? 0 : kDefaultRendezvousPort)};
  if (!flags.ips.empty()) launch.host = flags.ips[0];
  parallel.loopback_only = alone || launch.host.starts_with("127.") || launch.host == "::1" ||
                           launch.host == "localhost";
  return launch;
}

}  // namespace waybill
