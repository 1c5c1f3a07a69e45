#include <fmt/format.h>

#include "base/errors.h"
#include "cli/flags/commands.h"
#include "cli/flags/common.h"
#include "device/step.h"

namespace waybill {
namespace {

constexpr const char* kBenchExamples = R"(Examples:
  waybill bench step bench/shapes/ernie-4.5-21b-a3b --quantization w4afp8
  waybill bench experts bench/shapes/glm-4.5-air --tokens 1,256 --json
  waybill bench serve http://127.0.0.1:8000 --concurrency 64)";

// No benchmark needs a count that could overflow a product of two.
void AddCount(Flags app, const std::string& name, int& count, const std::string& help,
              int least = 1, int most = 1 << 20) {
  app.Add(name, &count, help).Between(least, most).ShowDefault();
}

void AddShapeFlags(Flags app, CommandLine& line) {
  AddModelArgument(app, line);
  AddCount(app, "--repeats", line.bench.repeats, "A time is the median of this many");
  app.Add("--layers", &line.bench.layers, "Cuts the model's depth").Between(1);
  AddModelFlags(app, line);
  AddDeviceFlags(app, line.engine);
  for (const char* unused : {"--load-format", "--max-model-len", "--gpu-memory-utilization"}) {
    app.Remove(unused);
  }
}

void AddStepFlags(Flags app, StepBenchOptions& step) {
  app.Add("--batch", &step.batches, "Sequences that decode in each case; 0 for none")
      .Between(0, 1 << 14)
      .ShowDefault();
  AddCount(app, "--context", step.context, "Tokens of each, the new ones included");
  app.Add("--prefill", &step.prefills, "Tokens of the prompt in each case; 0 for none")
      .Between(0, 1 << 18)
      .ShowDefault();
  AddCount(app, "--drafts", step.drafts, "MTP drafts to verify and make", 0, kMaxDrafts);
  AddCount(app, "--group-size", step.group_size, "Sequences that share a prompt");
  AddCount(app, "--shared-tokens", step.shared_tokens, "That prompt's length", 0);
  app.Add("--top-p", &step.top_p, "Of every draw").ShowDefault();
}

void AddExpertsFlags(Flags app, ExpertsBenchOptions& experts) {
  app.Add("--tokens", &experts.tokens, "In each case").Between(1, 1 << 18).ShowDefault();
  app.AddSwitch("--shared-experts", &experts.with_shared, "Runs the shared experts too");
}

void AddLoadFlags(Flags app, ServeBenchOptions& load) {
  app.Add("URL", &load.url, "The server, as in http://127.0.0.1:8000").Required();
  app.Add("--api-key", &load.api_key, "The server's");
  AddCount(app, "--groups", load.groups, "Prompts");
  AddCount(app, "--group-size", load.group_size, "Samples of each");
  AddCount(app, "--concurrency", load.concurrency, "Requests open at once");
  AddCount(app, "--prompt-tokens", load.prompt_tokens, "A prompt's length");
  AddCount(app, "--vocabulary", load.vocabulary, "Its ids lie below this");
  AddCount(app, "--median-tokens", load.median_tokens, "Of an output");
  AddCount(app, "--max-tokens", load.max_tokens, "Likewise");
  app.Add("--spread", &load.spread, "The deviation of a length's logarithm").ShowDefault();
  app.Add("--seed", &load.seed, "Fixes the load").Between(0, UINT64_MAX);
}

}  // namespace

Flags AddBench(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("bench", "Times a step, the experts or a server");
  app.Describe("Usage: waybill bench COMMAND", kBenchExamples);
  const auto add = [&](Command command, const std::string& name, const std::string& help) {
    const Flags added = app.AddCommand(name, help);
    added.OnEnd([&line, command] { line.command = command; });
    added.AddSwitch("--json", &line.bench.json, "Prints one JSON object a line");
    return added;
  };
  const Flags step = add(Command::kBenchStep, "step", "Decoding and prefill, with their floors");
  AddStepFlags(step, line.bench.step);
  AddShapeFlags(step, line);
  const Flags experts = add(Command::kBenchExperts, "experts", "One layer's experts, likewise");
  AddExpertsFlags(experts, line.bench.experts);
  AddShapeFlags(experts, line);
  AddLoadFlags(add(Command::kBenchServe, "serve", "Groups of samples over HTTP"), line.bench.serve);
  app.OnEnd([&line, app] {
    if (!app.has_command()) throw ConfigError("bench needs step, experts or serve");
    line.engine.dummy_weights = true;
    if (const float top_p = line.bench.step.top_p; !(top_p > 0 && top_p <= 1)) {
      throw ConfigError(fmt::format("--top-p is {}; use above 0 and at most 1", top_p));
    }
    if (const double spread = line.bench.serve.spread; !(spread >= 0 && spread <= 10)) {
      throw ConfigError(fmt::format("--spread is {}; use 0 to 10", spread));
    }
  });
  return app;
}

}  // namespace waybill
