#include "cli/run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <filesystem>
#include <iostream>
#include <new>

#include "base/errors.h"
#include "base/installation.h"
#include "cli/command_line.h"
#include "cli/serve_ranks.h"
#include "cpu/cpu.h"
#include "cuda/cuda_backend.h"

namespace waybill {
namespace {

constexpr const char* kEmbeddedModel = "sums";
constexpr const char* kDemoQuestion = "What is 23 + 45?";
constexpr const char* kDemoEnding = R"(
Each cell lists the experts that the token went to. This is the routing trace that waybill records
for a trainer to replay. The model is a tiny embedded one, right about half the time. Next, try:

  waybill generate "What is 21 + 34?" --show-experts
  waybill serve ibm-granite/granite-3.1-1b-a400m-instruct
  waybill --help

In a clone of the repository, scripts/run stands for waybill.
)";

std::filesystem::path EmbeddedModel() {
  std::filesystem::path folder = SharedDataFolder() / "models" / kEmbeddedModel;
  if (!std::filesystem::is_directory(folder)) {
    throw FileError(fmt::format(
        "the embedded model is not in {}; keep bin/ and share/ together, or name a MODEL",
        folder.string()));
  }
  return folder;
}

EngineOptions WithModelFolder(const CommandLine& line) {
  EngineOptions options = line.engine;
  options.model = line.model ? ResolveModel(*line.model, line.hub) : EmbeddedModel();
  return options;
}

void LogToStderr(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("waybill"));
  spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$: %v");
  spdlog::set_level(spdlog::level::from_str(level));
}

void PrintVersion() {
  const std::string obstacle = cuda::Probe().obstacle;
  std::cout << fmt::format("waybill {}\ncpu: {}\ncuda: {}\n", WAYBILL_VERSION,
                           fmt::join(cpu::SimdTargets(), ", "),
                           obstacle.empty() ? "ready" : obstacle);
}

void RunDemo(const CommandLine& line) {
  const EngineOptions options = WithModelFolder(line);
  std::cout << "> " << kDemoQuestion << '\n' << std::flush;
  Generate({.prompt = kDemoQuestion, .temperature = 0, .show_experts = true}, options, std::cout);
  std::cout << kDemoEnding;
}

void RunServer(const CommandLine& line) {
  ServerOptions options = line.server;
  if (options.served_model_name.empty()) {
    options.served_model_name = line.model.value_or(kEmbeddedModel);
  }
  ServeRanks(options, WithModelFolder(line), line.ranks, line.launch, WAYBILL_VERSION);
}

int Execute(const CommandLine& line) {
  int status = 0;
  LogToStderr(line.log_level);
  switch (line.command) {
    case Command::kDemo:
      RunDemo(line);
      break;
    case Command::kHelp:
      std::cout << line.help;
      break;
    case Command::kVersion:
      PrintVersion();
      break;
    case Command::kServe:
      RunServer(line);
      break;
    case Command::kGenerate:
      Generate(line.generate, WithModelFolder(line), std::cout);
      break;
    case Command::kQuantize:
      Quantize(WithModelFolder(line), line.quantize, std::cout);
      break;
    case Command::kInspect:
      Inspect(WithModelFolder(line), std::cout);
      break;
    case Command::kShow:
      ShowTrace(line.trace,
                line.model ? std::optional(ResolveModel(*line.model, line.hub)) : std::nullopt,
                std::cout);
      break;
    case Command::kDiff:
      status = DiffTraces(line.trace, std::cout) ? 0 : 1;
      break;
    case Command::kPlot:
      PlotTraces(line.trace, std::cout);
      break;
    case Command::kBenchStep:
      BenchStep(line.bench, WithModelFolder(line), std::cout);
      break;
    case Command::kBenchExperts:
      BenchExperts(line.bench, WithModelFolder(line), std::cout);
      break;
    case Command::kBenchServe:
      BenchServe(line.bench, std::cout);
      break;
  }
  if (!std::cout.flush()) throw FileError("cannot write to standard output");
  return status;
}

// Messages quote files and arguments, which must not break the line or steer the terminal.
void PrintError(std::string message) {
  std::ranges::replace_if(message, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  std::cerr << "waybill: error: " + message + '\n';
}

}  // namespace

int Run(const std::vector<std::string>& arguments) {
  int status_on_error = 2;
  try {
    const CommandLine line = ParseCommandLine(arguments);
    if (line.trace.path.empty()) status_on_error = 1;
    return Execute(line);
  } catch (const std::bad_alloc&) {
    PrintError("out of memory; lower --max-total-tokens, or use --quantization");
  } catch (const std::exception& error) {
    PrintError(error.what());
  }
  return status_on_error;
}

}  // namespace waybill
