#include "cli/flags/common.h"

#include "cli/foreign_flags.h"
#include "device/step.h"
#include "parallel/placement.h"

namespace waybill {

Flag AddModelArgument(Flags app, CommandLine& line) {
  return app.AddText("MODEL", ModelSetter(line),
                     "A checkpoint's folder or Hugging Face name; by default, the embedded model");
}

void AddCheckpointFlags(Flags app, CommandLine& line) {
  app.StartGroup("Model");
  app.Add("--revision", &line.hub.revision, "The hub's branch, tag or commit").ShowDefault();
  app.Add("-q,--quantization", &line.engine.quantization,
          "Quantizes the weights: block_wise_fp8, wfp8afp8, w4afp8, wint8, wint4, ...");
  app.Add("--quant-group-size", &line.engine.quant_group_size,
          "Inputs that share a scale in the experts' activations: 128, or -1 for all");
}

void AddModelFlags(Flags app, CommandLine& line) {
  AddCheckpointFlags(app, line);
  app.AddChoice("--load-format", &line.engine.dummy_weights,
                {{"auto", false}, {"safetensors", false}, {"dummy", true}},
                "Where weights come from (dummy ones are random)");
  app.AddChoice(
      "--kv-cache-dtype", &line.engine.fp8_cache,
      {{"auto", false}, {"bf16", false}, {"bfloat16", false}, {"fp8", true}, {"fp8_e4m3", true}},
      "The type of cached keys and values");
  app.AddChoice("--lm-head-quantization", &line.engine.int8_head,
                {{"none", false}, {"bf16", false}, {"int8", true}}, "Quantizes the output head");
  app.Add("--max-model-len,--context-length", &line.engine.max_model_len,
          "Tokens of a prompt and its output together")
      .Between(1);
}

void AddDeviceChoice(Flags app, EngineOptions& engine) {
  app.StartGroup("Device");
  app.AddChoice(
      "--device", &engine.device,
      {{"auto", DeviceChoice::kAuto}, {"cuda", DeviceChoice::kCuda}, {"cpu", DeviceChoice::kCpu}},
      "The back end");
}

void AddDeviceFlags(Flags app, EngineOptions& engine) {
  AddDeviceChoice(app, engine);
  app.Add("--gpu-memory-utilization,--mem-fraction-static", &engine.gpu_memory_utilization,
          "The share of the GPU's memory to fill")
      .ShowDefault();
  app.AddAction(
      "--enforce-eager,--disable-cuda-graph", [&] { engine.graphs = false; },
      "Runs without CUDA graphs");
  app.AddText(
         "--graph-optimization-config",
         [&](const std::string& json) { engine.graphs &= ParseGraphConfig(json); },
         R"(The same, as {"use_cudagraph": false})")
      .ShowType("JSON");
  app.Add("--threads", &engine.threads, "CPU threads; by default, all that may be used")
      .Between(0, 4096);
  app.Add("--simd-target", &engine.simd_target,
          "A CPU instruction set that --version lists; by default, the best");
}

void AddBatchingFlags(Flags app, EngineOptions& engine) {
  app.StartGroup("Batching and cache");
  app.Add("--max-num-seqs,--max-running-requests", &engine.max_num_seqs,
          "Sequences that run at once")
      .Between(1);
  app.Add("--max-num-batched-tokens,--chunked-prefill-size", &engine.max_num_batched_tokens,
          "Tokens in one step")
      .Between(1);
  app.Add("--max-total-tokens", &engine.max_total_tokens, "Positions in the KV cache")
      .Between(1, INT64_MAX);
  app.AddSwitch("--enable-prefix-caching,!--no-enable-prefix-caching,!--disable-radix-cache",
                &engine.prefix_caching, "Reuses the cache of a common prefix; on by default");
}

void AddSpeculationFlags(Flags app, SpeculationFlags& flags) {
  app.StartGroup("Speculation");
  const Flag config =
      app.Add("--speculative-config", &flags.config,
              R"(Verifies several tokens a step, as in {"method": "mtp"} or "ngram")")
          .ShowType("JSON");
  const Flag algorithm = app.Add("--speculative-algorithm", &flags.algorithm,
                                 "The same in SGLang's words: EAGLE or NEXTN for mtp, or NGRAM")
                             .OneOf({"EAGLE", "NEXTN", "NGRAM"})
                             .Excludes(config);
  app.Add("--speculative-num-steps", &flags.steps, "The most drafts a step")
      .Between(1, kMaxDrafts)
      .Needs(algorithm);
  app.Add("--speculative-num-draft-tokens", &flags.draft_tokens, "Or that number plus one")
      .Between(2, kMaxDrafts + 1)
      .Needs(algorithm);
  app.Add("--speculative-draft-model-path", &flags.draft_model,
          "The draft layer's folder, if it has its own")
      .Needs(algorithm);
}

void AddRankFlags(Flags app, RankFlags& flags, ParallelOptions& parallel) {
  app.StartGroup("Ranks");
  app.Add("--data-parallel-size,--dp-size,--dp,-dp", &flags.data_parallel_size,
          "Ranks on all nodes; each is a process with its own GPU, requests and cache")
      .Between(1, kMaxRanks);
  app.AddSwitch("--enable-expert-parallel", &parallel.expert_parallel,
                "Spreads the experts over the ranks, which are otherwise replicas");
  app.Add("--ep-size,--ep", &flags.ep_size, "Both of those, in SGLang's words")
      .Between(1, kMaxRanks);
  app.AddSwitch("--use-internode-ll-two-stage", &parallel.two_stage,
                "Sends a token once to each node, and on from there");
  app.Add("--max-dispatch-tokens", &parallel.max_dispatch_tokens,
          "The most tokens that a rank sends at once")
      .Between(1)
      .ShowDefault();
  app.AddText(
      "--expert-placement", [&](const std::string& file) { parallel.expert_placement = file; },
      "A JSON file that moves and copies experts");
  const Flag ips = app.Add("--ips", &flags.ips, "Each node's address, with commas between");
  app.Add("--node-rank", &flags.node_rank, "This node's place; by default, as in --ips").Between(0);
  app.Add("--ranks-per-node", &parallel.ranks_per_node, "By default, an even share")
      .Between(1, kMaxRanks);
  app.Add("--nnodes", &flags.nodes, "The number of nodes").Between(1, kMaxRanks);
  const Flag port = app.Add("--rendezvous-port", &flags.rendezvous_port,
                            "Where ranks meet, on the first node; by default, 29600")
                        .Between(1, 65535);
  app.AddText(
         "--dist-init-addr", [&](const std::string& address) { SetRendezvous(flags, address); },
         "The same as HOST:PORT, in SGLang's words")
      .Excludes(ips)
      .Excludes(port);
  app.Add("--rank-timeout", &flags.rank_timeout, "The most seconds that a step may take")
      .ShowDefault();
}

void AddLogprobsMode(Flags app, LogprobMode& mode) {
  app.AddChoice(
      "--logprobs-mode", &mode,
      {{"raw_logprobs", LogprobMode::kRaw}, {"processed_logprobs", LogprobMode::kProcessed}},
      "Before or after penalties, temperature and truncation");
}

void AddChatTemplate(Flags app, std::string& chat_template) {
  app.Add("--chat-template", &chat_template, "A Jinja file or text, in place of the model's");
}

void AddLogLevel(Flags app, std::string& level, const std::string& fallback) {
  app.OnStart([&level, fallback] { level = fallback; });
  app.Add("--log-level", &level, "The least that is logged: debug, info, warning, error")
      .OneOf({"debug", "info", "warning", "error"})
      .ShowDefault(fallback);
}

}  // namespace waybill
