#include <fmt/format.h>

#include <filesystem>
#include <utility>

#include "base/errors.h"
#include "cli/flags/commands.h"
#include "cli/flags/common.h"

namespace waybill {
namespace {

constexpr const char* kGenerateExamples = R"(Examples:
  waybill generate "What is 21 + 34?" --show-experts
  waybill generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --temperature 0
  waybill generate ./my-model "Once upon a time" --raw --max-tokens 50 --json)";

void AddSamplingFlags(Flags app, GenerateOptions& options) {
  app.StartGroup("Sampling (by default, as the model's generation_config.json says)");
  app.Add("--temperature", &options.temperature, "0 is greedy");
  app.Add("--top-k", &options.top_k, "Keeps this many of the likeliest tokens");
  app.Add("--top-p", &options.top_p, "Keeps the likeliest tokens that hold this mass");
  app.Add("--min-p", &options.min_p, "Keeps tokens with this share of the highest chance");
  app.Add("--repetition-penalty", &options.repetition_penalty, "1 is none");
  app.Add("--presence-penalty", &options.presence_penalty, "0 is none");
  app.Add("--frequency-penalty", &options.frequency_penalty, "0 is none");
  app.Add("--seed", &options.seed, "Makes the output repeatable").Between(0, UINT64_MAX);
}

void AddTextFlags(Flags app, CommandLine& line) {
  GenerateOptions& options = line.generate;
  app.StartGroup("Input and output");
  const Flag raw = app.AddSwitch("--raw", &options.raw, "Continues PROMPT, with no chat template");
  app.Add("--system", &options.system, "A system message").Excludes(raw);
  AddChatTemplate(app, options.chat_template);
  app.Add("--max-tokens", &options.max_tokens, "The most tokens to generate")
      .Between(1)
      .ShowDefault();
  app.AddSwitch("--ignore-eos", &options.ignore_eos, "Goes on past the model's end token");
  app.AddSwitch("--show-experts", &options.show_experts, "Prints the experts of each new token");
  app.AddSwitch("--json", &options.json, "Prints text, ids, log-probabilities and routes as JSON");
  AddLogprobsMode(app, options.logprobs_mode);
  AddLogLevel(app, line.log_level, "warning");
}

// The parser fills positionals from the left, so a lone one arrives as the model.
void TakeLoneArgumentAsPrompt(CommandLine& line) {
  if (!line.model) throw ConfigError("generate needs a PROMPT; see `waybill generate --help`");
  std::error_code not_a_path;
  if (std::filesystem::exists(std::filesystem::path(*line.model) / "config.json", not_a_path)) {
    throw ConfigError(fmt::format("{:?} is a model; give a PROMPT after it", *line.model));
  }
  line.generate.prompt = *std::exchange(line.model, std::nullopt);
}

}  // namespace

Flags AddGenerate(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("generate", "Answers one prompt, without a server");
  app.Describe("Usage: waybill generate [MODEL] PROMPT [OPTIONS]", kGenerateExamples);
  AddModelArgument(app, line);
  const Flag prompt = app.Add("PROMPT", &line.generate.prompt, "The user's message");
  AddTextFlags(app, line);
  AddSamplingFlags(app, line.generate);
  AddModelFlags(app, line);
  AddBatchingFlags(app, line.engine);
  AddSpeculationFlags(app, line.speculation);
  AddDeviceFlags(app, line.engine);
  app.OnEnd([&line, prompt] {
    line.command = Command::kGenerate;
    if (!prompt.given()) TakeLoneArgumentAsPrompt(line);
  });
  return app;
}

}  // namespace waybill
