#include "cli/command_line.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <filesystem>
#include <functional>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "cli/foreign_flags.h"
#include "device/step.h"
#include "parallel/placement.h"
#include "replay/config.h"

namespace waybill {
namespace {

constexpr const char* kModelHelp =
    "A checkpoint's folder or Hugging Face name; by default, the embedded model";

constexpr const char* kExamples = R"(Examples:
  waybill                                 ask the embedded model, and show its experts
  waybill generate "What is 21 + 34?"
  waybill serve ibm-granite/granite-3.1-1b-a400m-instruct
  waybill serve --help)";

constexpr const char* kServeExamples = R"(Examples:
  waybill serve ibm-granite/granite-3.1-1b-a400m-instruct --port 8000
  waybill serve baidu/ERNIE-4.5-21B-A3B-PT --quantization w4afp8 \
      --routing-replay-config '{"enable_routing_replay": true, "local_store_dir": "traces"}'

In a flag's name, _ equals -. docs/flags.md lists the other servers' flags that are accepted.)";

constexpr const char* kServersExamples = R"(Example:
  waybill multi_api_server --num-servers 2 --ports 8000,8001 --args --model ./my-model \
      --data-parallel-size 2 --enable-expert-parallel --quantization w4afp8)";

constexpr const char* kGenerateExamples = R"(Examples:
  waybill generate "What is 21 + 34?" --show-experts
  waybill generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --temperature 0
  waybill generate ./my-model "Once upon a time" --raw --max-tokens 50 --json)";

constexpr const char* kQuantizeExamples = R"(Example:
  waybill quantize baidu/ERNIE-4.5-21B-A3B-PT ernie-w4afp8 --quantization w4afp8
  waybill serve ernie-w4afp8)";

constexpr const char* kInspectExamples = R"(Example:
  waybill inspect zai-org/GLM-4.5 --quantization w4afp8 --ep-size 8 --max-model-len 32768)";

constexpr const char* kTraceExamples = R"(Examples:
  waybill trace show traces/problem-17 --model ./my-model
  waybill trace diff baseline traces --threshold 0.99
  waybill trace plot traces -o load.svg)";

constexpr const char* kBenchExamples = R"(Examples:
  waybill bench step bench/shapes/ernie-4.5-21b-a3b --quantization w4afp8
  waybill bench experts bench/shapes/glm-4.5-air --tokens 1,256 --json
  waybill bench serve http://127.0.0.1:8000 --concurrency 64)";

template <typename Integer>
CLI::Validator Between(Integer lowest, Integer highest = std::numeric_limits<Integer>::max()) {
  return CLI::Validator(
      [=](const std::string& text) {
        Integer value = 0;
        const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
        const bool valid = error == std::errc() && end == text.data() + text.size() &&
                           value >= lowest && value <= highest;
        return valid
                   ? ""
                   : fmt::format("{:?} is not a whole number from {} to {}", text, lowest, highest);
      },
      "");
}

// An option whose text `take` converts and stores.
CLI::Option* AddText(CLI::App& app, const std::string& names,
                     const std::function<void(const std::string&)>& take, const std::string& help) {
  return app.add_option_function<std::string>(names, take, help);
}

// An option that takes one argument, with commas between its items.
template <typename Item>
CLI::Option* AddList(CLI::App& app, const std::string& name, std::vector<Item>& items,
                     const std::string& help) {
  return app.add_option(name, items, help)->delimiter(',')->allow_extra_args(false)->take_all();
}

// An option that takes one of some words. The first is the default.
template <typename Value>
void AddChoice(CLI::App& app, const std::string& name, Value& target,
               const std::vector<std::pair<std::string, Value>>& choices, const std::string& help) {
  std::string words;
  for (const auto& choice : choices) words += (words.empty() ? "" : ", ") + choice.first;
  const auto take = [=, &target](const std::string& word) {
    const auto chosen = std::ranges::find(choices, word, &std::pair<std::string, Value>::first);
    if (chosen == choices.end()) {
      throw ConfigError(fmt::format("{} is {:?}; use one of {}", name, word, words));
    }
    target = chosen->second;
  };
  AddText(app, name, take, fmt::format("{}: {}", help, words))->default_str(choices[0].first);
}

void AddCheckpointFlags(CLI::App& app, CommandLine& line) {
  app.option_defaults()->group("Model");
  app.add_option("--revision", line.hub.revision, "The hub's branch, tag or commit")
      ->capture_default_str();
  app.add_option("-q,--quantization", line.engine.quantization,
                 "Quantizes the weights: block_wise_fp8, wfp8afp8, w4afp8, wint8, wint4, ...");
  app.add_option("--quant-group-size", line.engine.quant_group_size,
                 "Inputs that share a scale in the experts' activations: 128, or -1 for all");
}

void AddModelFlags(CLI::App& app, CommandLine& line) {
  AddCheckpointFlags(app, line);
  AddChoice(app, "--load-format", line.engine.dummy_weights,
            {{"auto", false}, {"safetensors", false}, {"dummy", true}},
            "Where weights come from (dummy ones are random)");
  AddChoice(
      app, "--kv-cache-dtype", line.engine.fp8_cache,
      {{"auto", false}, {"bf16", false}, {"bfloat16", false}, {"fp8", true}, {"fp8_e4m3", true}},
      "The type of cached keys and values");
  app.add_option("--max-model-len,--context-length", line.engine.max_model_len,
                 "Tokens of a prompt and its output together")
      ->check(Between(1));
}

void AddDeviceChoice(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Device");
  AddChoice(
      app, "--device", engine.device,
      {{"auto", DeviceChoice::kAuto}, {"cuda", DeviceChoice::kCuda}, {"cpu", DeviceChoice::kCpu}},
      "The back end");
}

void AddDeviceFlags(CLI::App& app, EngineOptions& engine) {
  AddDeviceChoice(app, engine);
  app.add_option("--gpu-memory-utilization,--mem-fraction-static", engine.gpu_memory_utilization,
                 "The share of the GPU's memory to fill")
      ->capture_default_str();
  app.add_flag_callback(
      "--enforce-eager,--disable-cuda-graph", [&] { engine.graphs = false; },
      "Runs without CUDA graphs");
  AddText(
      app, "--graph-optimization-config",
      [&](const std::string& json) { engine.graphs &= ParseGraphConfig(json); },
      R"(The same, as {"use_cudagraph": false})")
      ->type_name("JSON");
  app.add_option("--threads", engine.threads, "CPU threads; by default, all that may be used")
      ->check(Between(0, 4096));
  app.add_option("--simd-target", engine.simd_target,
                 "A CPU instruction set that --version lists; by default, the best");
}

void AddBatchingFlags(CLI::App& app, EngineOptions& engine) {
  app.option_defaults()->group("Batching and cache");
  app.add_option("--max-num-seqs,--max-running-requests", engine.max_num_seqs,
                 "Sequences that run at once")
      ->check(Between(1));
  app.add_option("--max-num-batched-tokens,--chunked-prefill-size", engine.max_num_batched_tokens,
                 "Tokens in one step")
      ->check(Between(1));
  app.add_option("--max-total-tokens", engine.max_total_tokens, "Positions in the KV cache")
      ->check(Between<int64_t>(1));
  app.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching,!--disable-radix-cache",
               engine.prefix_caching, "Reuses the cache of a common prefix; on by default")
      ->disable_flag_override();
}

void AddSpeculationFlags(CLI::App& app, SpeculationFlags& flags) {
  app.option_defaults()->group("Speculation");
  CLI::Option* config =
      app.add_option("--speculative-config", flags.config,
                     R"(Verifies several tokens a step, as in {"method": "mtp"} or "ngram")")
          ->type_name("JSON");
  CLI::Option* algorithm =
      app.add_option("--speculative-algorithm", flags.algorithm,
                     "The same in SGLang's words: EAGLE or NEXTN for mtp, or NGRAM")
          ->transform(CLI::IsMember({"EAGLE", "NEXTN", "NGRAM"}, CLI::ignore_case).description(""))
          ->excludes(config);
  app.add_option("--speculative-num-steps", flags.steps, "The most drafts a step")
      ->check(Between(1, kMaxDrafts))
      ->needs(algorithm);
  app.add_option("--speculative-num-draft-tokens", flags.draft_tokens, "Or that number plus one")
      ->check(Between(2, kMaxDrafts + 1))
      ->needs(algorithm);
  app.add_option("--speculative-draft-model-path", flags.draft_model,
                 "The draft layer's folder, if it has its own")
      ->needs(algorithm);
}

void AddRankFlags(CLI::App& app, RankFlags& flags, ParallelOptions& parallel) {
  app.allow_non_standard_option_names();  // As in -dp.
  app.option_defaults()->group("Ranks");
  app.add_option("--data-parallel-size,--dp-size,--dp,-dp", flags.data_parallel_size,
                 "Ranks on all nodes; each is a process with its own GPU, requests and cache")
      ->check(Between(1, kMaxRanks));
  app.add_flag("--enable-expert-parallel", parallel.expert_parallel,
               "Spreads the experts over the ranks, which are otherwise replicas");
  app.add_option("--ep-size,--ep", flags.ep_size, "Both of those, in SGLang's words")
      ->check(Between(1, kMaxRanks));
  app.add_flag("--use-internode-ll-two-stage", parallel.two_stage,
               "Sends a token once to each node, and on from there");
  app.add_option("--max-dispatch-tokens", parallel.max_dispatch_tokens,
                 "The most tokens that a rank sends at once")
      ->check(Between(1))
      ->capture_default_str();
  AddText(
      app, "--expert-placement", [&](const std::string& file) { parallel.expert_placement = file; },
      "A JSON file that moves and copies experts");
  CLI::Option* ips = AddList(app, "--ips", flags.ips, "Each node's address, with commas between");
  app.add_option("--node-rank", flags.node_rank, "This node's place; by default, as in --ips")
      ->check(Between(0));
  app.add_option("--ranks-per-node", parallel.ranks_per_node, "By default, an even share")
      ->check(Between(1, kMaxRanks));
  app.add_option("--nnodes", flags.nodes, "The number of nodes")->check(Between(1, kMaxRanks));
  CLI::Option* port = app.add_option("--rendezvous-port", flags.rendezvous_port,
                                     "Where ranks meet, on the first node; by default, 29600")
                          ->check(Between(1, 65535));
  AddText(
      app, "--dist-init-addr", [&](const std::string& address) { SetRendezvous(flags, address); },
      "The same as HOST:PORT, in SGLang's words")
      ->excludes(ips, port);
  app.add_option("--rank-timeout", flags.rank_timeout, "The most seconds that a step may take")
      ->capture_default_str();
}

void AddLogprobsMode(CLI::App& app, LogprobMode& mode) {
  AddChoice(app, "--logprobs-mode", mode,
            {{"raw_logprobs", LogprobMode::kRaw}, {"processed_logprobs", LogprobMode::kProcessed}},
            "Before or after penalties, temperature and truncation");
}

void AddChatTemplate(CLI::App& app, std::string& chat_template) {
  app.add_option("--chat-template", chat_template, "A Jinja file or text, in place of the model's");
}

void AddLogLevel(CLI::App& app, std::string& level, const std::string& fallback) {
  app.preparse_callback([&level, fallback](size_t /*arguments*/) { level = fallback; });
  app.add_option("--log-level", level, "The least that is logged: debug, info, warning, error")
      ->transform(
          CLI::IsMember({"debug", "info", "warning", "error"}, CLI::ignore_case).description(""))
      ->default_str(fallback);
}

void AddServerFlags(CLI::App& app, CommandLine& line) {
  ServerOptions& server = line.server;
  app.option_defaults()->group("Server");
  app.add_option("--host", server.host, "The address to listen on")->capture_default_str();
  app.add_option("--port", server.port, "0 picks a free one")
      ->check(Between(0, 65535))
      ->capture_default_str();
  app.add_option("--metrics-port", server.metrics_port, "A second port, for /metrics and /health")
      ->check(Between(0, 65535));
  app.add_option("--api-key", server.api_key, "The bearer token that requests must carry")
      ->envname("WAYBILL_API_KEY")
      ->check([](const std::string& key) { return key.empty() ? "the key is empty" : ""; });
  app.add_option("--served-model-name", server.served_model_name, "By default, MODEL as given");
  app.add_option("--max-body-bytes", server.max_body_bytes, "A larger request gets 413")
      ->check(Between<uint64_t>(1))
      ->capture_default_str();
  app.add_option("--max-queued-requests", line.engine.max_queued_requests, "More get 429")
      ->check(Between(1))
      ->capture_default_str();
  AddLogLevel(app, line.log_level, "info");
}

void AddControlFlags(CLI::App& app, CommandLine& line) {
  ServerOptions& server = line.server;
  app.option_defaults()->group("Control and weight updates");
  AddList(app, "--control-allow", server.control_allow,
          "Networks besides this host that may call control routes, as in 10.0.0.0/8");
  app.add_option("--admin-api-key", server.admin_api_key, "Or a bearer token that may call them")
      ->envname("WAYBILL_ADMIN_API_KEY")
      ->check([](const std::string& key) { return key.empty() ? "the key is empty" : ""; });
  AddText(
      app, "--weights-root", [&](const std::string& folder) { server.weights_root = folder; },
      "The folder within which updates from disk must lie")
      ->check(CLI::ExistingDirectory.description(""));
  AddChoice(app, "--weight-staging", line.engine.weight_staging,
            {{"auto", WeightStaging::kAuto},
             {"reserve", WeightStaging::kReserve},
             {"off", WeightStaging::kOff}},
            "Whether an update fills a second copy of the weights");
  app.add_option("--router-url", server.router_url, "A router to register with, once ready")
      ->check([](const std::string& url) {
        return url.starts_with("http://") || url.starts_with("https://") ? ""
                                                                         : "use http://HOST:PORT";
      });
  app.add_flag("--enable-memory-saver", server.memory_saver,
               "Only shows in /server_info; memory can always be released");
}

void AddRolloutFlags(CLI::App& app, CommandLine& line) {
  app.option_defaults()->group("Rollouts");
  AddText(
      app, "--routing-replay-config",
      [&](const std::string& json) { line.server.replay = ParseReplayConfig(json); },
      "Stores each request's routing trace")
      ->type_name("JSON");
  app.add_flag("--enable-return-routed-experts", line.server.return_routed_experts,
               "Lets replies hold their routing traces");
  AddChoice(app, "--routed-experts-format", line.server.routed_experts_format,
            {{"sglang", TraceEncoding::kSglang},
             {"vllm", TraceEncoding::kVllm},
             {"prime-rl", TraceEncoding::kPrimeRl}},
            "Whose form those traces have");
  app.add_flag("--enable-keep-sampling-mask,--return-sampling-mask", line.server.sampling_mask,
               "Returns the tokens that each draw kept, and log-probabilities over those");
  AddChatTemplate(app, line.server.chat_template);
  AddText(
      app, "--tool-call-parser",
      [&](const std::string& name) { line.server.tool_call_parser = ParseToolCallParser(name); },
      "hermes, glm45, ernie-x1, granite, none, ...; by default, as the chat template suggests");
  AddText(
      app, "--reasoning-parser",
      [&](const std::string& name) { line.server.reasoning_parser = ParseReasoningParser(name); },
      "qwen3, glm45, ernie-x1, none, ...; likewise");
  AddLogprobsMode(app, line.server.logprobs_mode);
  app.add_option("--max-logprobs", line.engine.max_logprobs,
                 "The most top log-probabilities that a request may ask for")
      ->check(Between(0))
      ->capture_default_str();
  app.add_option("--seed,--random-seed", line.engine.seed,
                 "Seeds the seeds of requests that bring none")
      ->check(Between<uint64_t>(0));
}

void AddForeignFlags(CLI::App& app) {
  app.option_defaults()->group("");  // Hides them from the help.
  for (const ForeignFlag& flag : ForeignFlags()) {
    if (flag.takes_value) {
      AddText(
          app, flag.names, [&](const std::string& value) { CheckForeignFlag(flag, value); }, "");
    } else {
      app.add_flag_callback(flag.names, [&] { CheckForeignFlag(flag, ""); });
    }
  }
}

void AddServeFlags(CLI::App& app, CommandLine& line) {
  const auto set_model = [&](const std::string& model) { line.model = model; };
  CLI::Option* positional = AddText(app, "MODEL", set_model, kModelHelp);
  AddText(app, "--model,--model-path", set_model, "MODEL, as a flag")
      ->group("Model")
      ->excludes(positional);
  AddModelFlags(app, line);
  AddServerFlags(app, line);
  AddControlFlags(app, line);
  AddRolloutFlags(app, line);
  AddBatchingFlags(app, line.engine);
  AddSpeculationFlags(app, line.speculation);
  AddDeviceFlags(app, line.engine);
  AddRankFlags(app, line.ranks, line.engine.parallel);
  AddForeignFlags(app);
  app.callback([&] { line.command = Command::kServe; });
}

void AddServe(CLI::App& program, CommandLine& line) {
  CLI::App& app = *program.add_subcommand("serve", "Serves a model over HTTP");
  app.usage("Usage: waybill serve [MODEL] [OPTIONS]")->footer(kServeExamples);
  AddServeFlags(app, line);
}

// FastDeploy's launcher hands on whatever follows --args. Here a flag may stand on either side.
void AddMultiApiServer(CLI::App& program, CommandLine& line) {
  CLI::App& app =
      *program.add_subcommand("multi_api_server", "The same, with a port for each rank");
  app.usage("Usage: waybill multi_api_server --ports A,B --args [MODEL] [OPTIONS]")
      ->footer(kServersExamples);
  RankFlags& flags = line.ranks;
  CLI::Option* ports = AddList(app, "--ports", flags.ports, "One for each rank of this node")
                           ->check(Between(0, 65535))
                           ->required();
  app.add_option("--num-servers", flags.servers, "Their number")->check(Between(1));
  AddList(app, "--metrics-ports", flags.metrics_ports, "Likewise, for /metrics and /health")
      ->check(Between(0, 65535));
  app.add_option("--controller-ports")->description("Accepted without effect");
  app.add_flag("--args", "Comes before the flags of serve");
  AddServeFlags(app, line);
  ports->excludes("--port", "--metrics-port");
}

void AddSamplingFlags(CLI::App& app, GenerateOptions& options) {
  app.option_defaults()->group("Sampling (by default, as the model's generation_config.json says)");
  app.add_option("--temperature", options.temperature, "0 is greedy");
  app.add_option("--top-k", options.top_k, "Keeps this many of the likeliest tokens");
  app.add_option("--top-p", options.top_p, "Keeps the likeliest tokens that hold this mass");
  app.add_option("--min-p", options.min_p, "Keeps tokens with this share of the highest chance");
  app.add_option("--repetition-penalty", options.repetition_penalty, "1 is none");
  app.add_option("--presence-penalty", options.presence_penalty, "0 is none");
  app.add_option("--frequency-penalty", options.frequency_penalty, "0 is none");
  app.add_option("--seed", options.seed, "Makes the output repeatable")
      ->check(Between<uint64_t>(0));
}

void AddTextFlags(CLI::App& app, CommandLine& line) {
  GenerateOptions& options = line.generate;
  app.option_defaults()->group("Input and output");
  CLI::Option* raw = app.add_flag("--raw", options.raw, "Continues PROMPT, with no chat template");
  app.add_option("--system", options.system, "A system message")->excludes(raw);
  AddChatTemplate(app, options.chat_template);
  app.add_option("--max-tokens", options.max_tokens, "The most tokens to generate")
      ->check(Between(1))
      ->capture_default_str();
  app.add_flag("--ignore-eos", options.ignore_eos, "Goes on past the model's end token");
  app.add_flag("--show-experts", options.show_experts, "Prints the experts of each new token");
  app.add_flag("--json", options.json, "Prints text, ids, log-probabilities and routes as JSON");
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

void AddGenerate(CLI::App& program, CommandLine& line) {
  CLI::App& app = *program.add_subcommand("generate", "Answers one prompt, without a server");
  app.usage("Usage: waybill generate [MODEL] PROMPT [OPTIONS]")->footer(kGenerateExamples);
  AddText(app, "MODEL", [&](const std::string& model) { line.model = model; }, kModelHelp);
  CLI::Option* prompt = app.add_option("PROMPT", line.generate.prompt, "The user's message");
  AddTextFlags(app, line);
  AddSamplingFlags(app, line.generate);
  AddModelFlags(app, line);
  AddBatchingFlags(app, line.engine);
  AddSpeculationFlags(app, line.speculation);
  AddDeviceFlags(app, line.engine);
  app.callback([&line, prompt] {
    line.command = Command::kGenerate;
    if (prompt->empty()) TakeLoneArgumentAsPrompt(line);
  });
}

void AddQuantize(CLI::App& program, CommandLine& line) {
  CLI::App& app = *program.add_subcommand("quantize", "Writes a quantized copy of a checkpoint");
  app.usage("Usage: waybill quantize MODEL OUT --quantization SCHEME")->footer(kQuantizeExamples);
  AddText(
      app, "MODEL", [&](const std::string& model) { line.model = model; },
      "A checkpoint's folder or Hugging Face name")
      ->required();
  app.add_option("OUT", line.quantize.output, "A new or an empty folder")->required();
  app.add_option("--max-shard-bytes", line.quantize.shard_bytes, "Of one file's tensors")
      ->check(Between<uint64_t>(1))
      ->capture_default_str();
  AddCheckpointFlags(app, line);
  AddDeviceChoice(app, line.engine);
  app.callback([&] { line.command = Command::kQuantize; });
}

void AddInspect(CLI::App& program, CommandLine& line) {
  CLI::App& app = *program.add_subcommand("inspect", "Tells a model's shape, scheme and memory");
  app.usage("Usage: waybill inspect [MODEL] [OPTIONS]")->footer(kInspectExamples);
  AddText(app, "MODEL", [&](const std::string& model) { line.model = model; }, kModelHelp);
  AddModelFlags(app, line);
  AddBatchingFlags(app, line.engine);
  AddSpeculationFlags(app, line.speculation);
  AddDeviceChoice(app, line.engine);
  AddRankFlags(app, line.ranks, line.engine.parallel);
  app.callback([&] { line.command = Command::kInspect; });
}

void AddTrace(CLI::App& program, CommandLine& line) {
  CLI::App& app = *program.add_subcommand("trace", "Shows, compares and plots stored traces");
  app.usage("Usage: waybill trace COMMAND")->footer(kTraceExamples);
  const auto add = [&](Command command, const std::string& name, const std::string& help) {
    CLI::App* added = app.add_subcommand(name, help)->usage("");
    added->callback([&line, command] { line.command = command; });
    const std::string or_store = command == Command::kShow ? "" : ", or a whole store";
    added->add_option("TRACE", line.trace.path, "A folder <store>/<key>" + or_store)->required();
    return added;
  };
  CLI::App* show = add(Command::kShow, "show", "Lists the tokens with their experts");
  AddText(
      *show, "--model", [&](const std::string& model) { line.model = model; },
      "The checkpoint whose tokenizer spells the tokens");
  CLI::App* diff = add(Command::kDiff, "diff", "Gives each layer's overlap; exits with 1 if low");
  diff->add_option("OTHER", line.trace.other, "What to compare it with")->required();
  diff->add_option("--threshold", line.trace.threshold, "The least overlap, from 0 to 1")
      ->capture_default_str();
  add(Command::kPlot, "plot", "Draws each layer's expert load")
      ->add_option("-o,--output", line.trace.output, "The SVG file")
      ->capture_default_str();
  app.callback([&] {
    if (app.get_subcommands().empty()) throw ConfigError("trace needs show, diff or plot");
    if (line.trace.threshold >= 0 && line.trace.threshold <= 1) return;
    throw ConfigError(fmt::format("--threshold is {}; use 0 to 1", line.trace.threshold));
  });
}

// No benchmark needs a count that could overflow a product of two.
void AddCount(CLI::App& app, const std::string& name, int& count, const std::string& help,
              int least = 1, int most = 1 << 20) {
  app.add_option(name, count, help)->check(Between(least, most))->capture_default_str();
}

void AddShapeFlags(CLI::App& app, CommandLine& line) {
  AddText(app, "MODEL", [&](const std::string& model) { line.model = model; }, kModelHelp);
  AddCount(app, "--repeats", line.bench.repeats, "A time is the median of this many");
  app.add_option("--layers", line.bench.layers, "Cuts the model's depth")->check(Between(1));
  AddModelFlags(app, line);
  AddDeviceFlags(app, line.engine);
  for (const char* unused : {"--load-format", "--max-model-len", "--gpu-memory-utilization"}) {
    app.remove_option(app.get_option(unused));
  }
}

void AddStepFlags(CLI::App& app, StepBenchOptions& step) {
  AddList(app, "--batch", step.batches, "Sequences that decode in each case; 0 for none")
      ->check(Between(0, 1 << 14))
      ->capture_default_str();
  AddCount(app, "--context", step.context, "Tokens of each, the new ones included");
  AddList(app, "--prefill", step.prefills, "Tokens of the prompt in each case; 0 for none")
      ->check(Between(0, 1 << 18))
      ->capture_default_str();
  AddCount(app, "--drafts", step.drafts, "MTP drafts to verify and make", 0, kMaxDrafts);
  AddCount(app, "--group-size", step.group_size, "Sequences that share a prompt");
  AddCount(app, "--shared-tokens", step.shared_tokens, "That prompt's length", 0);
  app.add_option("--top-p", step.top_p, "Of every draw")->capture_default_str();
}

void AddExpertsFlags(CLI::App& app, ExpertsBenchOptions& experts) {
  AddList(app, "--tokens", experts.tokens, "In each case")
      ->check(Between(1, 1 << 18))
      ->capture_default_str();
  app.add_flag("--shared-experts", experts.with_shared, "Runs the shared experts too");
}

void AddLoadFlags(CLI::App& app, ServeBenchOptions& load) {
  app.add_option("URL", load.url, "The server, as in http://127.0.0.1:8000")->required();
  app.add_option("--api-key", load.api_key, "The server's");
  AddCount(app, "--groups", load.groups, "Prompts");
  AddCount(app, "--group-size", load.group_size, "Samples of each");
  AddCount(app, "--concurrency", load.concurrency, "Requests open at once");
  AddCount(app, "--prompt-tokens", load.prompt_tokens, "A prompt's length");
  AddCount(app, "--vocabulary", load.vocabulary, "Its ids lie below this");
  AddCount(app, "--median-tokens", load.median_tokens, "Of an output");
  AddCount(app, "--max-tokens", load.max_tokens, "Likewise");
  app.add_option("--spread", load.spread, "The deviation of a length's logarithm")
      ->capture_default_str();
  app.add_option("--seed", load.seed, "Fixes the load")->check(Between<uint64_t>(0));
}

void AddBench(CLI::App& program, CommandLine& line) {
  CLI::App& app = *program.add_subcommand("bench", "Times a step, the experts or a server");
  app.usage("Usage: waybill bench COMMAND")->footer(kBenchExamples);
  const auto add = [&](Command command, const std::string& name, const std::string& help) {
    CLI::App* added = app.add_subcommand(name, help)->usage("");
    added->callback([&line, command] { line.command = command; });
    added->add_flag("--json", line.bench.json, "Prints one JSON object a line");
    return added;
  };
  CLI::App& step = *add(Command::kBenchStep, "step", "Decoding and prefill, with their floors");
  AddStepFlags(step, line.bench.step);
  AddShapeFlags(step, line);
  CLI::App& experts = *add(Command::kBenchExperts, "experts", "One layer's experts, likewise");
  AddExpertsFlags(experts, line.bench.experts);
  AddShapeFlags(experts, line);
  AddLoadFlags(*add(Command::kBenchServe, "serve", "Groups of samples over HTTP"),
               line.bench.serve);
  app.callback([&] {
    if (app.get_subcommands().empty()) throw ConfigError("bench needs step, experts or serve");
    line.engine.dummy_weights = true;
    if (const float top_p = line.bench.step.top_p; !(top_p > 0 && top_p <= 1)) {
      throw ConfigError(fmt::format("--top-p is {}; use above 0 and at most 1", top_p));
    }
    if (const double spread = line.bench.serve.spread; !(spread >= 0 && spread <= 10)) {
      throw ConfigError(fmt::format("--spread is {}; use 0 to 10", spread));
    }
  });
}

// Spells each known flag with hyphens, and leaves every other argument as it is.
std::vector<std::string> WithHyphens(std::vector<std::string> arguments, CLI::App& program) {
  const CLI::App* command =
      arguments.empty() ? nullptr : program.get_subcommand_no_throw(arguments[0]);
  if (command != nullptr && arguments.size() > 1 && !command->get_subcommands({}).empty()) {
    command = command->get_subcommand_no_throw(arguments[1]);
  }
  for (std::string& argument : arguments) {
    if (command == nullptr || argument == "--") break;
    if (!argument.starts_with("--")) continue;
    std::string name = argument.substr(0, argument.find('='));
    std::ranges::replace(name, '_', '-');
    if (command->get_option_no_throw(name) != nullptr) argument.replace(0, name.size(), name);
  }
  return arguments;
}

// CLI11 takes [[aabb]] for an escaped [ab], so text of that form must be escaped itself.
std::vector<std::string> Escaped(std::vector<std::string> arguments) {
  for (std::string& argument : arguments) {
    if (!argument.starts_with("[[") || !argument.ends_with("]]")) continue;
    std::string doubled;
    for (const char c : argument) doubled.append(2, c);
    argument = std::move(doubled);
  }
  return arguments;
}

// Names only the first: what follows an unknown flag may be its value, and secret.
void RefuseLeftovers(const CLI::App& program) {
  for (const std::string& argument : program.remaining(/*recurse=*/true)) {
    if (argument == "--") continue;
    const bool is_flag = argument.starts_with('-');
    const std::vector<CLI::App*> commands = program.get_subcommands();
    throw ConfigError(fmt::format("{} {:?}; see `waybill {}--help`",
                                  is_flag ? "unknown flag" : "unexpected argument",
                                  is_flag ? argument.substr(0, argument.find('=')) : argument,
                                  commands.empty() ? "" : commands[0]->get_name() + " "));
  }
}

}  // namespace

CommandLine ParseCommandLine(const std::vector<std::string>& arguments) {
  CommandLine line;
  CLI::App program("Rolls out mixture-of-experts models, and records the experts of every token.",
                   "waybill");
  program.require_subcommand(0, 1)->allow_extras();
  program.option_defaults()->take_last();
  program.get_formatter()->column_width(36);
  program.get_formatter()->right_column_width(64);
  program.get_formatter()->long_option_alignment_ratio(0.18F);
  program.get_formatter()->enable_default_flag_values(false);
  program.get_formatter()->enable_footer_formatting(false);
  program.usage("Usage: waybill [COMMAND]")->footer(kExamples);
  program.set_version_flag("--version", "", "Prints the version and the back ends");
  AddServe(program, line);
  AddMultiApiServer(program, line);
  AddGenerate(program, line);
  AddQuantize(program, line);
  AddInspect(program, line);
  AddTrace(program, line);
  AddBench(program, line);
  try {
    std::vector<std::string> reversed = Escaped(WithHyphens(arguments, program));
    std::ranges::reverse(reversed);
    program.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    return {.command = Command::kHelp, .help = program.help()};
  } catch (const CLI::CallForVersion&) {
    return {.command = Command::kVersion};
  } catch (const CLI::ParseError& error) {
    RefuseLeftovers(program);
    throw ConfigError(error.what());
  }
  RefuseLeftovers(program);
  line.launch = PlanLaunch(line.ranks, line.engine.parallel);
  ApplySpeculationFlags(line.speculation, line.model, line.engine);
  line.hub.weights = !line.engine.dummy_weights && line.command != Command::kShow &&
                     line.command != Command::kInspect;
  return line;
}

}  // namespace waybill
