#include "cli/serve_ranks.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cstdlib>
#include <semaphore>
#include <utility>

#include "cli/launcher.h"
#include "engine/ranks/ranks.h"

namespace waybill {
namespace {

void WaitForEnd(Group& group) {
  std::counting_semaphore<2> ended(0);
  const auto end = [&ended](int, const std::string&) { ended.release(); };
  const Group::Subscription failed = group.Subscribe(Topic::kFailed, end);
  const Group::Subscription stopping = group.Subscribe(Topic::kStopping, end);
  ended.acquire();
}

// NCCL takes its settings from the environment alone. The user's own win.
void ConfigureNccl(int rank, bool loopback_only) {
  setenv("NCCL_GRAPH_REGISTER", "0", 0);  // A release of memory would leave a registration stale.
  if (loopback_only) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  // Ranks may share a GPU only if each claims a host of its own.
  constexpr std::string_view kField = "{rank}";
  const char* given = std::getenv("NCCL_HOSTID");
  std::string name = given != nullptr ? given : "";
  const size_t at = name.find(kField);
  if (at == std::string::npos) return;
  setenv("NCCL_HOSTID", name.replace(at, kField.size(), std::to_string(rank)).c_str(), 1);
}

void RunRank(const ServerOptions& server, EngineOptions engine, bool port_each,
             const GroupOptions& joining, Descriptor listener, Lifeline& lifeline) {
  spdlog::set_pattern(fmt::format("%Y-%m-%d %T.%e %^%l%$: rank {}: %v", joining.rank));
  spdlog::info("process {}, one of {} ranks", getpid(), joining.ranks);
  ConfigureNccl(joining.rank, engine.parallel.loopback_only);
  std::shared_ptr<Group> group;
  const auto make_engine = [&](const EngineOptions& options) {
    group = std::make_shared<Group>(joining, std::move(listener));
    lifeline.Watch(group);
    group->Agree({{"the command", port_each ? "multi_api_server" : "serve"},
                  {"--rank-timeout", fmt::to_string(joining.timeout.count())}});
    std::unique_ptr<Engine> own = MakeRankEngine(options, group);
    lifeline.SetReady();
    return port_each || joining.rank != 0 ? std::move(own) : MakeFront(std::move(own), group);
  };
  if (port_each || joining.rank == 0) {
    Serve(server, std::move(engine), Hosting{make_engine, [&group] { WaitForEnd(*group); }});
  } else {
    engine.record_routes |= server.needs_routes();
    engine.record_positions = server.needs_positions();
    const std::unique_ptr<Engine> own = make_engine(engine);
    ServeFront(*own, *group);
  }
}

ServerOptions WithOwnPorts(ServerOptions server, const RankFlags& flags, int local_rank) {
  if (flags.ports.empty()) return server;
  server.port = flags.ports[local_rank];
  server.metrics_port.reset();
  if (!flags.metrics_ports.empty()) server.metrics_port = flags.metrics_ports[local_rank];
  return server;
}

}  // namespace

void ServeRanks(const ServerOptions& server, const EngineOptions& engine, const RankFlags& flags,
                const Launch& launch, const std::string& version) {
  if (engine.parallel.ranks == 1) return Serve(WithOwnPorts(server, flags, 0), engine);
  GroupOptions joining{.ranks = engine.parallel.ranks,
                       .host = launch.host,
                       .port = launch.port,
                       .version = version,
                       .timeout = std::chrono::duration<double>(flags.rank_timeout)};
  Descriptor listener;
  if (launch.first_rank == 0) {
    listener = Listen(launch.host, launch.port);
    joining.port = PortOf(listener);
  }
  Launcher launcher(joining.timeout);
  for (int local_rank = 0; local_rank < engine.parallel.local_ranks; ++local_rank) {
    joining.rank = launch.first_rank + local_rank;
    launcher.Start(joining.rank, [&](Lifeline& lifeline) {
      RunRank(WithOwnPorts(server, flags, local_rank), engine, !flags.ports.empty(), joining,
              std::move(listener), lifeline);
    });
    listener = Descriptor();  // Rank 0 has it now.
  }
  launcher.Wait();
}

}  // namespace waybill
