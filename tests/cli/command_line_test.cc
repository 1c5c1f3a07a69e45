#include "cli/command_line.h"

#include <gmock/gmock.h>

#include <iterator>
#include <sstream>
#include <tuple>

#include "base/errors.h"
#include "base/files.h"
#include "cli/foreign_flags.h"

namespace waybill {
namespace {

using testing::HasSubstr;
using testing::Not;

CommandLine Parse(const std::string& words) {
  std::istringstream stream(words);
  return ParseCommandLine({std::istream_iterator<std::string>(stream), {}});
}

std::string Refusal(const std::string& words) {
  try {
    Parse(words);
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(CommandLineTest, DefaultsAreSafe) {
  const CommandLine line = Parse("serve");
  EXPECT_EQ(line.command, Command::kServe);
  EXPECT_EQ(line.model, std::nullopt);
  EXPECT_EQ(line.server.host, "127.0.0.1");
  EXPECT_EQ(line.log_level, "info");
  EXPECT_TRUE(line.engine.prefix_caching && line.engine.graphs && line.hub.weights);
  EXPECT_EQ(Parse("").command, Command::kDemo);
}

TEST(CommandLineTest, TheThreeServersSpellingsMeanTheSame) {
  for (const char* words : {
           "serve --model m --max_model_len 1 --max-num-seqs 2 --max_num_batched-tokens=3 --seed 4 "
           "--gpu-memory-utilization 0.5 --no-enable-prefix-caching --tensor-parallel-size 1 "
           R"(--graph-optimization-config {"use_cudagraph":false,"graph_opt_level":0} )"
           "--engine-worker-queue-port 1,2 --cache-queue-port 3 --load-choices default_v1 "
           "--enable-logprob --lm_head-fp32 --moe-gate-fp32 --enable-expert-parallel",
           "serve m --max-model-len 1 --max-num-seqs 2 --max-num-batched-tokens 3 --seed 4 -tp 1 "
           "--gpu-memory-utilization 0.5 --no-enable-prefix-caching --enforce-eager "
           "--trust-remote-code",
           "serve --model-path m --context-length 1 --max-running-requests 2 --random-seed 4 "
           "--chunked-prefill-size 3 --mem-fraction-static 0.5 --disable-radix-cache --tp-size 1 "
           "--dp-size 1 --ep-size 1 --disable-cuda-graph --enable-fp32-lm-head",
       }) {
    SCOPED_TRACE(words);
    const CommandLine line = Parse(words);
    EXPECT_EQ(line.model, "m");
    EXPECT_EQ(line.engine.max_model_len, 1);
    EXPECT_EQ(line.engine.max_num_seqs, 2);
    EXPECT_EQ(line.engine.max_num_batched_tokens, 3);
    EXPECT_EQ(line.engine.seed, 4U);
    EXPECT_EQ(line.engine.gpu_memory_utilization, 0.5);
    EXPECT_FALSE(line.engine.prefix_caching);
    EXPECT_FALSE(line.engine.graphs);
  }
}

TEST(CommandLineTest, FlagsReachTheirOptions) {
  const CommandLine line = Parse(
      "serve --device cpu --load-format dummy --quantization w4afp8 --quant-group-size -1 "
      "--max-total-tokens 5000000000 --threads 3 --simd_target=AVX3_DL --max-logprobs 7 "
      "--logprobs-mode processed_logprobs --revision v_1 --log-level DEBUG --host :: --port 1 "
      "--port 2 --metrics-port 3 --api-key --not_a_flag --served-model-name [a,b] "
      R"(--chat-template t.jinja --routing-replay-config {"enable_routing_replay":true})");
  EXPECT_EQ(line.engine.device, DeviceChoice::kCpu);
  EXPECT_TRUE(line.engine.dummy_weights && !line.hub.weights);
  EXPECT_EQ(line.engine.quantization, "w4afp8");
  EXPECT_EQ(line.engine.quant_group_size, -1);
  EXPECT_EQ(line.engine.max_total_tokens, 5'000'000'000);
  EXPECT_EQ(line.engine.threads, 3);
  EXPECT_EQ(line.engine.simd_target, "AVX3_DL");
  EXPECT_EQ(line.engine.max_logprobs, 7);
  EXPECT_EQ(line.server.logprobs_mode, LogprobMode::kProcessed);
  EXPECT_EQ(line.hub.revision, "v_1");
  EXPECT_EQ(line.log_level, "debug");
  EXPECT_EQ(line.server.host, "::");
  EXPECT_EQ(line.server.port, 2);
  EXPECT_EQ(line.server.metrics_port, 3);
  EXPECT_EQ(line.server.api_key, "--not_a_flag");
  EXPECT_EQ(line.server.served_model_name, "[a,b]");
  EXPECT_EQ(line.server.chat_template, "t.jinja");
  EXPECT_TRUE(line.server.replay.enable_routing_replay);
  EXPECT_EQ(Parse("serve --port 08010").server.port, 8010);
}

TEST(CommandLineTest, EachSpellingOfSpeculationGivesItsCounts) {
  const auto config = [](const std::string& keys) { return "--speculative-config {" + keys + "}"; };
  for (const auto& [words, drafts, model_drafts] : std::vector<std::tuple<std::string, int, int>>{
           {config(""), 0, 0},
           {config(R"("method":"naive","num_speculative_tokens":2)"), 0, 0},
           {config(R"("method":"mtp","model":"m","quantization":"bf16","verify_window":null)"), 1,
            1},
           {config(R"("method":"mtp","num_speculative_tokens":3)"), 3, 3},
           {config(R"("method":"mtp","num_speculative_tokens":1,"num_model_steps":2)"), 2, 2},
           {config(R"("method":"mtp","num_speculative_tokens":5,"num_model_steps":2,)"
                   R"("mtp_strategy":"with_ngram","verify_strategy":"target_match")"),
            5, 2},
           {config(R"("method":"ngram","num_speculative_tokens":4,"accept_policy":"normal")"), 4,
            0},
           {"--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            3, 3},
           {"--speculative-algorithm ngram --speculative-num-draft-tokens 3", 2, 0},
       }) {
    const EngineOptions engine = Parse("serve m " + words).engine;
    EXPECT_EQ(engine.speculation.drafts, drafts) << words;
    EXPECT_EQ(engine.speculation.model_drafts, model_drafts) << words;
    EXPECT_TRUE(engine.speculation.adaptive && engine.draft_model.empty()) << words;
  }
  const EngineOptions engine =
      Parse("generate hi " + config(R"("method":"mtp","model":"models","adaptive":false,)"
                                    R"("min_ngram_size":3,"prompt_lookup_max":7)"))
          .engine;
  EXPECT_EQ(engine.draft_model, "models");
  EXPECT_FALSE(engine.speculation.adaptive);
  EXPECT_EQ(engine.speculation.min_ngram, 3);
  EXPECT_EQ(engine.speculation.max_ngram, 7);

  for (const std::string key :
       {R"("method":"suffix")", R"("num_speculative_tokens":6)", R"("num_model_steps":1.5)",
        R"("mtp_strategy":1)", R"("verify_strategy":"topp")", R"("accept_policy":"accept_all")",
        R"("verify_window":2)", R"("max_candidate_len":5)", R"("quantization":"wint4")",
        R"("adaptive":"no")", R"("methd":"mtp")"}) {
    EXPECT_THAT(Refusal("serve m " + config(R"("method":"mtp",)" + key)),
                HasSubstr(key.substr(0, key.find(':'))));
  }
  EXPECT_THAT(Refusal("serve " + config(R"("num_model_steps":1)")), HasSubstr("needs a method"));
  EXPECT_THAT(Refusal("serve " + config(R"("method":"mtp","model":"a/b")")), HasSubstr("a/b"));
}

TEST(CommandLineTest, RanksAreLaidOutInEachServersWords) {
  for (const char* words : {
           "serve --data-parallel-size 4 --enable-expert-parallel --ips ::1,::2 --node-rank 1",
           "serve --ips ::1 -dp 4 --enable-expert-parallel --ranks-per-node 2 --node-rank 1",
           "serve --ep-size 4 --nnodes 2 --node-rank 1 --dist-init-addr [::1]:29600",
           "multi_api_server --num-servers 2 --ports 1,2 --controller-ports 3,4 --args m "
           "--ep_size 4 --ips ::1,::2 --node_rank 1",
       }) {
    SCOPED_TRACE(words);
    const CommandLine line = Parse(words);
    const ParallelOptions& parallel = line.engine.parallel;
    EXPECT_TRUE(line.command == Command::kServe && parallel.expert_parallel);
    EXPECT_THAT((std::vector{parallel.ranks, *parallel.ranks_per_node, parallel.local_ranks,
                             line.launch.first_rank, line.launch.port}),
                testing::ElementsAre(4, 2, 2, 2, 29600));
    EXPECT_EQ(line.launch.host, "::1");
  }
  EXPECT_EQ(Parse("serve -dp 4 --ranks-per-node 2").engine.parallel.local_ranks, 4);
  EXPECT_EQ(Parse("multi_api_server --ports 0,0,0").engine.parallel.ranks, 3);
  EXPECT_THAT(Refusal("serve -tp 8"), HasSubstr("--data-parallel-size N --enable-expert-parallel"));
  EXPECT_THAT(Refusal("multi_api_server --ports 1,2 --args -dp 4"), HasSubstr("--ports"));
  EXPECT_THAT(Refusal("multi_api_server --ports 1,2 --num-servers 3"), HasSubstr("--num-servers"));
  EXPECT_THAT(Refusal("multi_api_server --ports 1,2 --args --port 3"), HasSubstr("excludes"));
}

TEST(CommandLineTest, APromptStaysText) {
  for (const char* prompt : {"serve", "generate", "[1,2]", "[[aa]]", "{}", "", "a_b \"c\"", "-5"}) {
    const CommandLine alone = ParseCommandLine({"generate", prompt, "--top_k", "3"});
    EXPECT_EQ(alone.generate.prompt, prompt);
    EXPECT_EQ(alone.model, std::nullopt);
    EXPECT_EQ(alone.generate.top_k, 3);
    const CommandLine both = ParseCommandLine({"generate", "m", prompt});
    EXPECT_EQ(both.generate.prompt, prompt);
    EXPECT_EQ(both.model, "m");
  }
  EXPECT_EQ(Parse("generate -- --top_k").generate.prompt, "--top_k");
}

TEST(CommandLineTest, RefusalsNameTheFlag) {
  for (const char* flag : {"--no-such-flag",
                           "--port 65536",
                           "--port",
                           "--max-model-len 0",
                           "--max-num-seqs 1.5",
                           "--seed -1",
                           "--seed 18446744073709551616",
                           "--device tpu",
                           "--log-level loud",
                           "--tensor-parallel-size 2",
                           "--data-parallel-size 0",
                           "--ep-size 2 --dp-size 4",
                           "--use-internode-ll-two-stage --dp-size 2",
                           "--expert-placement file --dp-size 2",
                           "--ranks-per-node 3 --dp-size 4",
                           "--ips 127.0.0.1,127.0.0.2 --dp-size 3",
                           "--ips 127.0.0.1,127.0.0.2 --dp-size 2",
                           "--nnodes 3 --ips 127.0.0.1,127.0.0.2 --dp-size 6",
                           "--node-rank 2 --dp-size 4 --ranks-per-node 2",
                           "--dist-init-addr host",
                           "--dist-init-addr host:65536",
                           "--rank-timeout nan",
                           "--speculative-config []",
                           "--speculative-algorithm EAGLE3",
                           "--speculative-num-steps 2",
                           "--speculative-num-steps 6 --speculative-algorithm EAGLE",
                           "--speculative-eagle-topk 4",
                           "--base-gpu-id 1",
                           "--weight-staging always",
                           "--router-url router:3000",
                           "--reasoning-parser granite",
                           "--tool-call-parser qwen3_coder",
                           "--load-choices other",
                           "--routed-experts-format npy",
                           "--graph-optimization-config []",
                           "--model other",
                           "--routing-replay-config {"}) {
    const std::string words = flag;
    EXPECT_THAT(Refusal("serve m " + words), HasSubstr(words.substr(0, words.find(' '))));
  }
  EXPECT_THAT(Refusal("sevre"), HasSubstr("sevre"));
  EXPECT_THAT(Refusal("generate"), HasSubstr("PROMPT"));
  EXPECT_THAT(Refusal("generate models/sums"), HasSubstr("PROMPT"));
  EXPECT_THAT(Refusal("generate m a b"), HasSubstr(R"(unexpected argument "b")"));
  EXPECT_THROW(ParseCommandLine({"serve", "--api-key", ""}), ConfigError);
}

TEST(CommandLineTest, AMistypedFlagsValueIsNotRepeated) {
  for (const char* words : {"serve m --apikey=secret", "serve m --apikey secret"}) {
    EXPECT_THAT(Refusal(words), testing::AllOf(HasSubstr("--apikey"), Not(HasSubstr("secret"))));
  }
}

TEST(CommandLineTest, TheManualHasEveryFlag) {
  std::string text = Parse("multi_api_server --help").help + Parse("generate --help").help;
  ASSERT_THAT(text, HasSubstr("--show-experts"));
  for (const ForeignFlag& flag : ForeignFlags()) text += std::string(" ") + flag.names;
  const std::string manual = ReadTextFile("docs/flags.md");
  for (size_t at = text.find("--"); at != std::string::npos; at = text.find("--", at + 2)) {
    const size_t end = text.find_first_not_of("-abcdefghijklmnopqrstuvwxyz0123456789", at);
    const std::string flag = text.substr(at, end - at);
    EXPECT_NE(manual.find('`' + flag), std::string::npos) << flag;
  }
}

}  // namespace
}  // namespace waybill
