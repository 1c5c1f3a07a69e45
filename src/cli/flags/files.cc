// The commands that work on files: checkpoints and traces.
#include <fmt/format.h>

#include "base/errors.h"
#include "cli/flags/commands.h"
#include "cli/flags/common.h"

namespace waybill {
namespace {

constexpr const char* kQuantizeExamples = R"(Example:
  waybill quantize baidu/ERNIE-4.5-21B-A3B-PT ernie-w4afp8 --quantization w4afp8
  waybill serve ernie-w4afp8)";

constexpr const char* kInspectExamples = R"(Example:
  waybill inspect zai-org/GLM-4.5 --quantization w4afp8 --ep-size 8 --max-model-len 32768)";

constexpr const char* kTraceExamples = R"(Examples:
  waybill trace show traces/problem-17 --model ./my-model
  waybill trace diff baseline traces --threshold 0.99
  waybill trace plot traces -o load.svg)";

}  // namespace

Flags AddQuantize(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("quantize", "Writes a quantized copy of a checkpoint");
  app.Describe("Usage: waybill quantize MODEL OUT --quantization SCHEME", kQuantizeExamples);
  app.AddText("MODEL", ModelSetter(line), "A checkpoint's folder or Hugging Face name").Required();
  app.Add("OUT", &line.quantize.output, "A new or an empty folder").Required();
  app.Add("--max-shard-bytes", &line.quantize.shard_bytes, "Of one file's tensors")
      .Between(1, UINT64_MAX)
      .ShowDefault();
  AddCheckpointFlags(app, line);
  AddDeviceChoice(app, line.engine);
  app.OnEnd([&] { line.command = Command::kQuantize; });
  return app;
}

Flags AddInspect(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("inspect", "Tells a model's shape, scheme and memory");
  app.Describe("Usage: waybill inspect [MODEL] [OPTIONS]", kInspectExamples);
  AddModelArgument(app, line);
  AddModelFlags(app, line);
  AddBatchingFlags(app, line.engine);
  AddSpeculationFlags(app, line.speculation);
  AddDeviceChoice(app, line.engine);
  AddRankFlags(app, line.ranks, line.engine.parallel);
  app.OnEnd([&] { line.command = Command::kInspect; });
  return app;
}

Flags AddTrace(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("trace", "Shows, compares and plots stored traces");
  app.Describe("Usage: waybill trace COMMAND", kTraceExamples);
  const auto add = [&](Command command, const std::string& name, const std::string& help) {
    const Flags added = app.AddCommand(name, help);
    added.OnEnd([&line, command] { line.command = command; });
    const std::string or_store = command == Command::kShow ? "" : ", or a whole store";
    added.Add("TRACE", &line.trace.path, "A folder <store>/<key>" + or_store).Required();
    return added;
  };
  const Flags show = add(Command::kShow, "show", "Lists the tokens with their experts");
  show.AddText("--model", ModelSetter(line), "The checkpoint whose tokenizer spells the tokens");
  const Flags diff = add(Command::kDiff, "diff", "Gives each layer's overlap; exits with 1 if low");
  diff.Add("OTHER", &line.trace.other, "What to compare it with").Required();
  diff.Add("--threshold", &line.trace.threshold, "The least overlap, from 0 to 1").ShowDefault();
  add(Command::kPlot, "plot", "Draws each layer's expert load")
      .Add("-o,--output", &line.trace.output, "The SVG file")
      .ShowDefault();
  app.OnEnd([&line, app] {
    if (!app.has_command()) throw ConfigError("trace needs show, diff or plot");
    if (line.trace.threshold >= 0 && line.trace.threshold <= 1) return;
    throw ConfigError(fmt::format("--threshold is {}; use 0 to 1", line.trace.threshold));
  });
  return app;
}

}  // namespace waybill
