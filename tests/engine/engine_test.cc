#include "engine/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <set>
#include <stdexcept>

#include "cpu/cpu.h"
#include "engine/device_choice.h"
#include "engine/memory_plan.h"
#include "small_models.h"
#include "support/backends.h"
#include "support/safetensors_writer.h"

namespace waybill {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<TokenId> TokensOf(const Completion& completion) {
  std::vector<TokenId> tokens;
  tokens.reserve(completion.tokens.size());
  for (const ScoredToken& drawn : completion.tokens) tokens.push_back(drawn.token);
  return tokens;
}

// A sink that keeps the last update of a request with one choice.
UpdateSink KeepEnding(std::promise<Update>& ending) {
  return [&ending](Update update) {
    if (update.finish) ending.set_value(std::move(update));
  };
}

// A proposer that fails the first step in which a choice decodes.
std::vector<TokenId> LoseTheDevice(std::span<const TokenId> /*tokens*/, int /*choice*/) {
  throw std::runtime_error("device lost");
}

class EngineTest : public testing::Test {
 protected:
  DummyModel model_{kSmallErnie};
  EngineOptions options_ = model_.options();
};

TEST_F(EngineTest, DescribesTheModelAndCutsTheContextToThePool) {
  options_.max_total_tokens = 100;
  const auto engine = MakeEngine(options_);
  const EngineInfo& info = engine->info();
  EXPECT_EQ(info.model_type, "ernie4_5_moe");
  EXPECT_THAT(info.moe_layers, ElementsAre(1, 2));
  EXPECT_EQ(info.max_total_tokens, 128);
  EXPECT_EQ(info.max_model_len, 128);

  EXPECT_THAT([&] { Complete(*engine, {SmallRequest(3, 1), SmallRequest(128, 1)}); },
              ThrowsMessage<RequestError>(HasSubstr("context length")));
  const auto results = Complete(*engine, {SmallRequest(120, 1000), SmallRequest(5, 2)});
  EXPECT_EQ(results[0][0].tokens.size(), 8);
  EXPECT_EQ(results[0][0].finish->reason, FinishReason::kLength);
  EXPECT_EQ(results[0][0].trace->rows(), 127);
  EXPECT_EQ(results[1][0].tokens.size(), 2);

  const EngineStats stats = engine->Stats();
  EXPECT_EQ(stats.prompt_tokens, 125);
  EXPECT_EQ(stats.generated_tokens, 10);
  EXPECT_EQ(stats.steps, 10);
  EXPECT_EQ(stats.decode_steps, 8);
  EXPECT_EQ(stats.running + stats.waiting, 0);
  EXPECT_EQ(stats.cache_usage, 0);
}

TEST_F(EngineTest, RefusesOptionsByTheirFlags) {
  const auto refuses = [&](const std::string& flag, auto&& change) {
    EngineOptions options = options_;
    change(options);
    EXPECT_THAT([&] { MakeEngine(options); }, ThrowsMessage<ConfigError>(HasSubstr(flag)));
  };
  refuses("--max-num-seqs", [](EngineOptions& o) { o.max_num_seqs = 0; });
  refuses("--max-num-batched-tokens", [](EngineOptions& o) { o.max_num_batched_tokens = -1; });
  refuses("--max-logprobs", [](EngineOptions& o) { o.max_logprobs = 1025; });
  refuses("--gpu-memory-utilization", [](EngineOptions& o) { o.gpu_memory_utilization = 1.5; });
  refuses("--max-model-len", [](EngineOptions& o) { o.max_model_len = 1025; });
  refuses("raise --max-total-tokens", [](EngineOptions& o) {
    o.max_model_len = 512;
    o.max_total_tokens = 256;
  });
}

// Neither folder has weights, so a later refusal would be a FileError.
TEST(MakeEngineTest, RefusesBeforeReadingWeights) {
  const DummyModel dense(R"({"model_type": "llama"})");
  const DummyModel huge(R"({"model_type": "qwen3_moe", "num_hidden_layers": 500,
      "num_experts": 1024, "hidden_size": 8192, "moe_intermediate_size": 8192})");
  for (const auto& [model, remedy] : {std::pair(&dense, "dense"), {&huge, "--quantization"}}) {
    EngineOptions options = model->options();
    options.dummy_weights = false;
    EXPECT_THAT([&] { MakeEngine(options); }, ThrowsMessage<ConfigError>(HasSubstr(remedy)));
  }
}

// The CPU lends its sizes to a plan for a GPU.
TEST_F(EngineTest, AGpusPoolTakesWhatTheUtilizationLeaves) {
  const ModelNeeds needs{
      .shape = MakeEngine(options_)->info().shape, .context = 1 << 20, .weight_bytes = 1 << 20};
  const auto device = cpu::MakeDevice({.threads = 1});
  const auto plan = [&] { return PlanMemory(options_, needs, *device, /*on_gpu=*/true); };
  const double budget = 256 << 20;
  options_.gpu_memory_utilization = budget / device->memory().total;
  const auto [limits, pages] = plan();
  EXPECT_EQ(limits.rows, 8192);
  EXPECT_EQ(limits.ranges, 256);
  EXPECT_EQ(limits.context, pages * kPageTokens);
  const size_t used = needs.weight_bytes + device->ScratchBytes(needs.shape, limits) +
                      pages * device->PageBytes(needs.shape);
  EXPECT_LE(used, budget);
  EXPECT_GT(used, 0.9 * budget);

  options_.max_total_tokens = (pages + 1) * kPageTokens;
  EXPECT_THAT(plan, ThrowsMessage<ConfigError>(HasSubstr("--max-total-tokens")));
  options_.gpu_memory_utilization /= 256;
  EXPECT_THAT(plan, ThrowsMessage<ConfigError>(HasSubstr("raise --gpu-memory-utilization")));
}

TEST_F(EngineTest, AReserveTakesASecondCopyOfTheWeightsFromThePool) {
  ModelNeeds needs{.shape = MakeEngine(options_)->info().shape, .context = 1 << 20};
  const auto device = cpu::MakeDevice({.threads = 1});
  const auto plan = [&] { return PlanMemory(options_, needs, *device, /*on_gpu=*/true); };
  options_.gpu_memory_utilization = double{256 << 20} / device->memory().total;
  needs.weight_bytes = 100 * device->PageBytes(needs.shape);
  const int pages = plan().pages;
  options_.weight_staging = WeightStaging::kReserve;
  EXPECT_EQ(plan().pages, pages - 100);
  needs.weight_bytes = 130 << 20;
  EXPECT_THAT(plan, ThrowsMessage<ConfigError>(HasSubstr("leave out --weight-staging reserve")));
}

class StagingTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, StagingTest, EachBackend(), BackendName());

// The GPU's model has 3.4 GB of weights, and pages so large that they take all that is left.
TEST_P(StagingTest, WithAReserveAFullDeviceKeepsItsWeightsThroughAFailedUpdate) {
  const bool on_gpu = backend() == Backend::kCuda;
  const DummyModel model(!on_gpu ? kSmallErnie : R"({
      "model_type": "qwen3_moe", "vocab_size": 301, "max_position_embeddings": 32768,
      "num_hidden_layers": 16, "hidden_size": 1024, "num_attention_heads": 8,
      "num_key_value_heads": 8, "head_dim": 128, "num_experts": 16, "num_experts_per_tok": 2,
      "moe_intermediate_size": 2048})");
  const auto is_torn_under = [&](WeightStaging staging) {
    EngineOptions options = model.options();
    options.device = on_gpu ? DeviceChoice::kCuda : DeviceChoice::kCpu;
    options.gpu_memory_utilization = 1;
    options.weight_staging = staging;
    const auto engine = MakeEngine(options);
    const int hidden = engine->info().shape.hidden;
    const std::filesystem::path file = options.model / "update.safetensors";
    WriteSafetensors(file, {{"model.norm.weight", {{hidden}, std::vector<float>(hidden)}}});
    engine->Control(control::Begin());
    engine->Control(control::Upload{ReadTextFile(file)});
    engine->Control(control::Cancel());
    return engine->state().torn;
  };
  EXPECT_FALSE(is_torn_under(WeightStaging::kReserve));
  EXPECT_EQ(is_torn_under(WeightStaging::kAuto), on_gpu);
  EXPECT_TRUE(is_torn_under(WeightStaging::kOff));
}

TEST(DeviceChoiceTest, WarnsOnlyOfMoreRanksThanGpus) {
  EXPECT_THAT(SharingWarning(8, 4), testing::Optional(HasSubstr("8 ranks share 4 GPU")));
  EXPECT_EQ(SharingWarning(4, 4), std::nullopt);
  EXPECT_EQ(SharingWarning(4, 0), std::nullopt);  // That is an error, and has its own message.
}

TEST_F(EngineTest, OnlySeededSamplesRepeat) {
  Request seeded = SmallRequest(5, 12);
  seeded.n = 4;
  seeded.sampling.seed = 1;
  std::set<std::vector<TokenId>> distinct;
  for (int server = 0; server < 2; ++server) {
    for (const auto& choices :
         Complete(*MakeEngine(options_), {seeded, SmallRequest(5, 12), SmallRequest(5, 12)})) {
      for (const Completion& choice : choices) distinct.insert(TokensOf(choice));
    }
  }
  EXPECT_EQ(distinct.size(), 4 + 2 * 2);
}

TEST_F(EngineTest, ColdSamplingIsGreedy) {
  std::vector<Request> requests(4, SmallRequest(5, 8));
  requests[0].sampling.temperature = 0;
  requests[1].sampling.temperature = 1e-30f;
  requests[2].sampling.top_p = 1e-9f;
  requests[3].sampling.top_p = 0;
  const auto results = Complete(*MakeEngine(options_), requests);
  for (const auto& choices : results) EXPECT_EQ(TokensOf(choices[0]), TokensOf(results[0][0]));
  for (const ScoredToken& drawn : results[0][0].tokens) EXPECT_EQ(drawn.rank, 1);
}

TEST_F(EngineTest, ScoringAnOutputGivesItsLogprobsAndItsTrace) {
  const auto engine = MakeEngine(options_);
  Request request = SmallRequest(60, 10);
  const Completion rollout = Complete(*engine, {request})[0][0];
  for (TokenId token : TokensOf(rollout)) request.prompt.push_back(token);
  request.stop.max_tokens = 0;
  request.logprobs.prompt_start = 60;
  const Completion scored = Complete(*engine, {request})[0][0];
  EXPECT_TRUE(scored.tokens.empty());
  EXPECT_EQ(scored.prompt_scores, rollout.tokens);
  EXPECT_EQ(scored.trace, rollout.trace);
}

TEST_F(EngineTest, MinTokensHoldsBackTheEndToken) {
  const auto engine = MakeEngine(options_);
  Request request = SmallRequest(5, 20);
  request.stop = {.min_tokens = 6};
  request.sampling.logit_bias = {{engine->info().eos_tokens.at(0), 100}};
  const Completion result = Complete(*engine, {request})[0][0];
  EXPECT_EQ(result.tokens.size(), 7);
  EXPECT_EQ(result.finish->reason, FinishReason::kStopToken);
}

TEST_F(EngineTest, AnAbortTakesEffectBeforeTheNextStep) {
  std::promise<Update> ending;
  const auto engine = MakeEngine(options_);
  engine->Submit(SmallRequest(5, 500), [&, keep = KeepEnding(ending)](Update update) {
    engine->Abort(update.request);
    keep(std::move(update));
  });
  const Update last = ending.get_future().get();
  EXPECT_EQ(last.finish->reason, FinishReason::kAbort);
  // The first token arrives during the second step.
  EXPECT_EQ(last.trace->rows(), 6);
  EXPECT_EQ(engine->Stats().steps, 2);
  EXPECT_EQ(engine->Stats().cache_usage, 0);
}

TEST_F(EngineTest, DestructionEndsEveryChoice) {
  options_.max_num_seqs = 1;
  Request request = SmallRequest(5, 1000);
  request.n = kMaxChoices;
  std::vector<FinishReason> endings;
  MakeEngine(options_)->Submit(request, [&](const Update& update) {
    if (update.finish) endings.push_back(update.finish->reason);
  });
  ASSERT_EQ(endings.size(), kMaxChoices);
  EXPECT_EQ(endings.back(), FinishReason::kAbort);
}

TEST_F(EngineTest, AFullQueueRefusesUntilItDrains) {
  options_.max_queued_requests = 2;
  const auto engine = MakeEngine(options_);
  EXPECT_THROW(Complete(*engine, std::vector(3, SmallRequest(5, 1))), QueueFullError);
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(Complete(*engine, std::vector(2, SmallRequest(5, 1))).size(), 2);
  }
}

TEST_F(EngineTest, ASinkThatThrowsHarmsNobodyElse) {
  const auto engine = MakeEngine(options_);
  engine->Submit(SmallRequest(5, 3), [](const Update&) { throw std::runtime_error("gone"); });
  EXPECT_EQ(Complete(*engine, {SmallRequest(5, 4)})[0][0].tokens.size(), 4);
  EXPECT_FALSE(engine->Fault());
}

TEST_F(EngineTest, AFailedStepFailsEveryOpenChoiceAndTheHealth) {
  options_.max_num_seqs = 1;
  options_.speculation = {.drafts = 1, .proposer = LoseTheDevice};
  const auto engine = MakeEngine(options_);
  Request request = SmallRequest(5, 4);
  request.n = 2;
  for (const auto& choices : Complete(*engine, {request, request})) {
    ASSERT_EQ(choices.size(), 2);
    for (const Completion& choice : choices) {
      EXPECT_EQ(choice.finish->reason, FinishReason::kError);
      EXPECT_THAT(choice.finish->error, HasSubstr("device lost"));
    }
  }
  EXPECT_THAT(engine->Fault().value(), HasSubstr("device lost"));
  EXPECT_THROW(Complete(*engine, {request}), EngineFailedError);
  EXPECT_THROW(engine->Control(control::Resume()), EngineFailedError);
}

// The first step's updates would go out during the second, which fails as it is planned.
TEST_F(EngineTest, WhatWasCommittedIsDeliveredBeforeAFailure) {
  std::vector requests = {SmallRequest(5, 1), SmallRequest(6, 4, /*theme=*/1)};
  for (Request& request : requests) request.sampling.seed = 1;
  const auto reference = Complete(*MakeEngine(options_), requests);
  options_.speculation = {.drafts = 1, .proposer = LoseTheDevice};
  const auto results = Complete(*MakeEngine(options_), requests);

  const Completion& ended = results[0][0];
  EXPECT_EQ(ended.finish->reason, FinishReason::kLength);
  EXPECT_EQ(ended.tokens, reference[0][0].tokens);
  EXPECT_EQ(ended.trace, reference[0][0].trace);
  const Completion& cut = results[1][0];
  EXPECT_THAT(cut.finish.value().error, HasSubstr("device lost"));
  EXPECT_THAT(cut.tokens, ElementsAre(reference[1][0].tokens[0]));
  EXPECT_FALSE(cut.trace);
}

}  // namespace
}  // namespace waybill
