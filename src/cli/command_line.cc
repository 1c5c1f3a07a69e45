#include "cli/command_line.h"

#include "cli/flags/commands.h"

namespace waybill {
namespace {

constexpr const char* kExamples = R"(Examples:
  waybill                                 ask the embedded model, and show its experts
  waybill generate "What is 21 + 34?"
  waybill serve ibm-granite/granite-3.1-1b-a400m-instruct
  waybill serve --help)";

}  // namespace

CommandLine ParseCommandLine(const std::vector<std::string>& arguments) {
  CommandLine line;
  Parser parser("waybill",
                "Rolls out mixture-of-experts models, and records the experts of every token.");
  const Flags program = parser.flags();
  program.Describe("Usage: waybill [COMMAND]", kExamples);
  for (const auto add : {AddServe, AddMultiApiServer, AddGenerate}) {
    add(program, line).ListUnder("Rolling out");
  }
  for (const auto add : {AddInspect, AddQuantize}) add(program, line).ListUnder("Checkpoints");
  for (const auto add : {AddTrace, AddBench})
    add(program, line).ListUnder("Checking and measuring");

  const Parser::Outcome outcome = parser.Parse(arguments);
  if (outcome == Parser::Outcome::kHelp) return {.command = Command::kHelp, .help = parser.Help()};
  if (outcome == Parser::Outcome::kVersion) return {.command = Command::kVersion};
  line.launch = PlanLaunch(line.ranks, line.engine.parallel);
  ApplySpeculationFlags(line.speculation, line.model, line.engine);
  line.hub.weights = !line.engine.dummy_weights && line.command != Command::kShow &&
                     line.command != Command::kInspect;
  return line;
}

}  // namespace waybill
