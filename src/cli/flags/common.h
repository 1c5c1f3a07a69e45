// Flags that several commands share.
#pragma once

#include <string>

#include "cli/command_line.h"
#include "cli/flags/parser.h"

namespace waybill {

// For AddText(). As an optional target, the model would take "" and "{}" for no value.
inline auto ModelSetter(CommandLine& line) {
  return [&line](const std::string& model) { line.model = model; };
}

Flag AddModelArgument(Flags app, CommandLine& line);

// Each of these starts a group in the help.
void AddCheckpointFlags(Flags app, CommandLine& line);
void AddModelFlags(Flags app, CommandLine& line);  // Those of the checkpoint, and more.
void AddDeviceChoice(Flags app, EngineOptions& engine);
void AddDeviceFlags(Flags app, EngineOptions& engine);  // That choice, and more.
void AddBatchingFlags(Flags app, EngineOptions& engine);
void AddSpeculationFlags(Flags app, SpeculationFlags& flags);
void AddRankFlags(Flags app, RankFlags& flags, ParallelOptions& parallel);

// These join the group before them.
void AddLogprobsMode(Flags app, LogprobMode& mode);
void AddChatTemplate(Flags app, std::string& chat_template);
void AddLogLevel(Flags app, std::string& level, const std::string& fallback);

}  // namespace waybill
