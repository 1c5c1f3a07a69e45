#pragma once

#include <optional>
#include <string>
#include <vector>

#include "benchmark/benchmark.h"
#include "checkpoint/hub.h"
#include "cli/checkpoint_commands.h"
#include "cli/generate.h"
#include "cli/rank_flags.h"
#include "cli/speculation_flags.h"
#include "cli/trace/commands.h"
#include "engine/options.h"
#include "server/server.h"

namespace waybill {

enum class Command {
  kDemo,
  kHelp,
  kVersion,
  kServe,
  kGenerate,
  kQuantize,
  kInspect,
  kShow,
  kDiff,
  kPlot,
  kBenchStep,
  kBenchExperts,
  kBenchServe
};

// What the arguments ask for. `engine.model` is empty until `model` has been resolved.
struct CommandLine {
  Command command = Command::kDemo;
  std::string help;                  // For kHelp.
  std::optional<std::string> model;  // A folder or a hub name; empty for the embedded model.
  std::string log_level = "warning";
  HubOptions hub;
  EngineOptions engine;
  SpeculationFlags speculation;  // Already applied to `engine`.
  RankFlags ranks;
  Launch launch;
  ServerOptions server;
  GenerateOptions generate;
  QuantizeFlags quantize;
  TraceOptions trace;
  BenchOptions bench;
};

// `arguments` leave out the program's name. Throws ConfigError.
CommandLine ParseCommandLine(const std::vector<std::string>& arguments);

}  // namespace waybill
