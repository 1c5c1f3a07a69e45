#include <fmt/format.h>

#include <filesystem>

#include "cli/flags/commands.h"
#include "cli/flags/common.h"
#include "cli/foreign_flags.h"
#include "replay/config.h"

namespace waybill {
namespace {

constexpr const char* kServeExamples = R"(Examples:
  waybill serve ibm-granite/granite-3.1-1b-a400m-instruct --port 8000
  waybill serve baidu/ERNIE-4.5-21B-A3B-PT --quantization w4afp8 \
      --routing-replay-config '{"enable_routing_replay": true, "local_store_dir": "traces"}'

In a flag's name, _ equals -. docs/flags.md lists the other servers' flags that are accepted.)";

constexpr const char* kServersExamples = R"(Example:
  waybill multi_api_server --num-servers 2 --ports 8000,8001 --args --model ./my-model \
      --data-parallel-size 2 --enable-expert-parallel --quantization w4afp8)";

std::string FaultOfKey(const std::string& key) { return key.empty() ? "the key is empty" : ""; }

std::string FaultOfFolder(const std::string& path) {
  std::error_code absent;
  return std::filesystem::is_directory(path, absent) ? "" : fmt::format("{:?} is no folder", path);
}

void AddServerFlags(Flags app, CommandLine& line) {
  ServerOptions& server = line.server;
  app.StartGroup("Server");
  app.Add("--host", &server.host, "The address to listen on").ShowDefault();
  app.Add("--port", &server.port, "0 picks a free one").Between(0, 65535).ShowDefault();
  app.Add("--metrics-port", &server.metrics_port, "A second port, for /metrics and /health")
      .Between(0, 65535);
  app.Add("--api-key", &server.api_key, "The bearer token that requests must carry")
      .OrEnvironment("WAYBILL_API_KEY")
      .Check(FaultOfKey);
  app.Add("--served-model-name", &server.served_model_name, "By default, MODEL as given");
  app.Add("--max-body-bytes", &server.max_body_bytes, "A larger request gets 413")
      .Between(1, UINT64_MAX)
      .ShowDefault();
  app.Add("--max-reply-scores", &server.max_reply_scores, "Log-probabilities in one reply")
      .Between(1, UINT64_MAX)
      .ShowDefault();
  app.Add("--max-queued-requests", &line.engine.max_queued_requests, "More get 429")
      .Between(1)
      .ShowDefault();
  AddLogLevel(app, line.log_level, "info");
}

void AddControlFlags(Flags app, CommandLine& line) {
  ServerOptions& server = line.server;
  app.StartGroup("Control and weight updates");
  app.Add("--control-allow", &server.control_allow,
          "Networks besides this host that may call control routes, as in 10.0.0.0/8");
  app.Add("--admin-api-key", &server.admin_api_key, "Or a bearer token that may call them")
      .OrEnvironment("WAYBILL_ADMIN_API_KEY")
      .Check(FaultOfKey);
  app.AddText(
         "--weights-root", [&](const std::string& folder) { server.weights_root = folder; },
         "The folder within which updates from disk must lie")
      .Check(FaultOfFolder);
  app.AddChoice("--weight-staging", &line.engine.weight_staging,
                {{"auto", WeightStaging::kAuto},
                 {"reserve", WeightStaging::kReserve},
                 {"off", WeightStaging::kOff}},
                "Whether an update fills a second copy of the weights");
  app.Add("--router-url", &server.router_url, "A router to register with, once ready")
      .Check([](const std::string& url) {
        return url.starts_with("http://") || url.starts_with("https://") ? ""
                                                                         : "use http://HOST:PORT";
      });
  app.AddSwitch("--enable-memory-saver", &server.memory_saver,
                "Only shows in /server_info; memory can always be released");
}

void AddRolloutFlags(Flags app, CommandLine& line) {
  app.StartGroup("Rollouts");
  app.AddText(
         "--routing-replay-config",
         [&](const std::string& json) { line.server.replay = ParseReplayConfig(json); },
         "Stores each request's routing trace")
      .ShowType("JSON");
  app.AddSwitch("--enable-return-routed-experts", &line.server.return_routed_experts,
                "Lets replies hold their routing traces");
  app.AddChoice("--routed-experts-format", &line.server.routed_experts_format,
                {{"sglang", TraceEncoding::kSglang},
                 {"vllm", TraceEncoding::kVllm},
                 {"prime-rl", TraceEncoding::kPrimeRl}},
                "Whose form those traces have");
  app.AddSwitch("--enable-keep-sampling-mask,--return-sampling-mask", &line.server.sampling_mask,
                "Returns the tokens that each draw kept, and log-probabilities over those");
  AddChatTemplate(app, line.server.chat_template);
  app.AddText(
      "--tool-call-parser",
      [&](const std::string& name) { line.server.tool_call_parser = ParseToolCallParser(name); },
      "hermes, glm45, ernie-x1, granite, none, ...; by default, as the chat template suggests");
  app.AddText(
      "--reasoning-parser",
      [&](const std::string& name) { line.server.reasoning_parser = ParseReasoningParser(name); },
      "qwen3, glm45, ernie-x1, none, ...; likewise");
  AddLogprobsMode(app, line.server.logprobs_mode);
  app.Add("--max-logprobs", &line.engine.max_logprobs,
          "The most top log-probabilities that a request may ask for")
      .Between(0)
      .ShowDefault();
  app.Add("--seed,--random-seed", &line.engine.seed, "Seeds the seeds of requests that bring none")
      .Between(0, UINT64_MAX);
}

void AddForeignFlags(Flags app) {
  app.StartGroup("");  // Hides them from the help.
  for (const ForeignFlag& flag : ForeignFlags()) {
    if (flag.takes_value) {
      app.AddText(flag.names, [&](const std::string& value) { CheckForeignFlag(flag, value); }, "");
    } else {
      app.AddAction(flag.names, [&] { CheckForeignFlag(flag, ""); }, "");
    }
  }
}

void AddServeFlags(Flags app, CommandLine& line) {
  const Flag positional = AddModelArgument(app, line);
  app.StartGroup("Model");
  app.AddText("--model,--model-path", ModelSetter(line), "MODEL, as a flag").Excludes(positional);
  AddModelFlags(app, line);
  AddServerFlags(app, line);
  AddControlFlags(app, line);
  AddRolloutFlags(app, line);
  AddBatchingFlags(app, line.engine);
  AddSpeculationFlags(app, line.speculation);
  AddDeviceFlags(app, line.engine);
  AddRankFlags(app, line.ranks, line.engine.parallel);
  AddForeignFlags(app);
  app.OnEnd([&] { line.command = Command::kServe; });
}

}  // namespace

Flags AddServe(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("serve", "Serves a model over HTTP");
  app.Describe("Usage: waybill serve [MODEL] [OPTIONS]", kServeExamples);
  AddServeFlags(app, line);
  return app;
}

// FastDeploy's launcher hands on whatever follows --args. Here a flag may stand on either side.
Flags AddMultiApiServer(Flags program, CommandLine& line) {
  const Flags app = program.AddCommand("multi_api_server", "The same, with a port for each rank");
  app.Describe("Usage: waybill multi_api_server --ports A,B --args [MODEL] [OPTIONS]",
               kServersExamples);
  RankFlags& flags = line.ranks;
  const Flag ports = app.Add("--ports", &flags.ports, "One for each rank of this node")
                         .Between(0, 65535)
                         .Required();
  app.Add("--num-servers", &flags.servers, "Their number").Between(1);
  app.Add("--metrics-ports", &flags.metrics_ports, "Likewise, for /metrics and /health")
      .Between(0, 65535);
  app.AddText("--controller-ports", [](const std::string&) {}, "Accepted without effect");
  app.AddAction("--args", [] {}, "Comes before the flags of serve");
  AddServeFlags(app, line);
  ports.Excludes(app.Find("--port")).Excludes(app.Find("--metrics-port"));
  return app;
}

}  // namespace waybill
