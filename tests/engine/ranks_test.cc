#include <gmock/gmock.h>
#include <unistd.h>

#include <latch>
#include <numeric>

#include "engine/ranks/balancer.h"
#include "rank_engines.h"
#include "small_models.h"

namespace waybill {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

using EngineMaker = std::function<std::unique_ptr<Engine>(const std::shared_ptr<Group>&)>;

// Runs `use` on the front of a group, and returns when every rank has ended.
void WithFront(int ranks, const EngineMaker& make, const std::function<void(Engine&)>& use) {
  const auto groups = MakeGroups(ranks);
  OnEachRank(ranks, [&](int rank) {
    std::unique_ptr<Engine> own = make(groups[rank]);
    rank == 0 ? use(*MakeFront(std::move(own), groups[0])) : ServeFront(*own, *groups[rank]);
  });
}

class RanksTest : public testing::Test {
 protected:
  // By UCX, if they share their experts.
  void WithRanks(const ParallelOptions& parallel, const std::function<void(Engine&)>& use) {
    EngineOptions options = options_;
    options.parallel = parallel;
    WithFront(
        parallel.ranks, [&](const auto& group) { return MakeRankEngine(options, group); }, use);
  }

  DummyModel model_{kSmallErnie};
  EngineOptions options_ = model_.options();
};

TEST_F(RanksTest, AFrontAnswersAndCountsAsOneEngineDoes) {
  options_.seed = 5;
  options_.prefix_caching = false;
  std::vector<Request> requests;
  requests.reserve(5);
  for (int theme = 0; theme < 5; ++theme) requests.push_back(SmallRequest(70, 6, theme));
  requests[1].logprobs = {.top = 2, .prompt_start = 3, .probes = {7}, .kept_sets = true};
  requests[1].sampling = {.top_k = 9, .logit_bias = {{7, 2}}};
  requests[2].stream = false;
  const auto lone = MakeEngine(options_);
  const auto reference = Complete(*lone, requests);
  std::vector<int64_t> chosen(size_t{2} * 7);
  for (const auto& choices : reference) {
    const std::vector<ExpertId> ids = choices[0].trace->Flatten();
    for (size_t i = 0; i < ids.size(); ++i) ++chosen[i / 3 % 2 * 7 + ids[i]];
  }
  EXPECT_EQ(lone->ExpertTokens(), chosen);
  const auto total = [](const auto& counts) { return std::reduce(counts.begin(), counts.end()); };

  for (const bool shared : {false, true}) {
    WithRanks({.ranks = 3, .expert_parallel = shared}, [&](Engine& front) {
      const auto results = Complete(front, requests);
      for (size_t i = 0; i < requests.size(); ++i) {
        const Completion &got = results[i][0], &expected = reference[i][0];
        EXPECT_TRUE(got.tokens == expected.tokens && got.trace == expected.trace &&
                    got.prompt_scores == expected.prompt_scores && got.finish == expected.finish);
      }
      const EngineStats stats = front.Stats();
      EXPECT_THAT((std::vector<int64_t>{stats.prompt_tokens, stats.generated_tokens, stats.rows,
                                        stats.running + stats.waiting, stats.sent_bytes[0] > 0}),
                  ElementsAre(5 * 70, 5 * 6, 5 * 75, 0, shared));
      while (total(front.ExpertTokens()) < total(chosen)) usleep(20'000);
      EXPECT_EQ(front.ExpertTokens(), chosen);
      EXPECT_THROW(Complete(front, {SmallRequest(0, 1)}), RequestError);
    });
  }
}

TEST_F(RanksTest, APromptGoesBackToTheRankThatCachedIt) {
  WithRanks({.ranks = 4}, [](Engine& front) {
    for (const int theme : {0, 1, 2}) Complete(front, {SmallRequest(130, 1, theme)});
    for (const int theme : {2, 2, 0, 1}) {
      EXPECT_EQ(Complete(front, {SmallRequest(200, 1, theme)})[0][0].cached_tokens / 128, 1);
    }
  });
}

TEST(BalancerTest, AGroupStaysTogetherUntilItsRankIsMuchBusier) {
  Balancer balancer(/*ranks=*/3, /*pages=*/1000, /*batch=*/32);
  const auto assign = [&](int theme, const char* salt = "") {
    return balancer.Assign(Balancer::PrefixKeys(SmallRequest(130, 1, theme).prompt, salt), 1);
  };
  EXPECT_THAT((std::vector{assign(0), assign(0), assign(0), assign(0), assign(0)}),
              ElementsAre(0, 0, 0, 0, 1));
  EXPECT_EQ(assign(0, "salt"), 2);
  for (int i = 0; i < 4; ++i) balancer.EndChoice(0);
  EXPECT_EQ(assign(1), 0);
}

TEST_F(RanksTest, AbortsAFullQueueAndTheFrontsEndReachTheRanks) {
  options_.max_num_seqs = 1;
  options_.max_queued_requests = 2;
  Request endless = SmallRequest(5, 1000);
  endless.n = kMaxChoices;
  std::latch first_ended(kMaxChoices);
  std::atomic<int> aborted = 0;
  const auto sink = [&](const Update& update) {
    if (!update.finish) return;
    aborted += update.finish->reason == FinishReason::kAbort;
    if (update.request == 2) first_ended.count_down();
  };
  WithRanks({.ranks = 2, .expert_parallel = true}, [&](Engine& front) {
    const std::vector<RequestId> ids = front.SubmitAll({endless, endless}, sink);
    EXPECT_THROW(front.Submit(endless, sink), QueueFullError);
    front.Abort(ids[1]);
    first_ended.wait();
    EXPECT_EQ(Complete(front, {SmallRequest(5, 2)})[0][0].tokens.size(), 2);
  });
  EXPECT_GT(aborted, 3 * kMaxChoices / 2);
}

TEST_F(RanksTest, AHoldAtTheFrontReachesEveryRank) {
  for (const bool shared : {false, true}) {
    std::latch ended(3);
    std::atomic<int> tokens = 0;
    const auto sink = [&](const Update& update) {
      tokens += static_cast<int>(update.tokens.size());
      if (update.finish) ended.count_down();
    };
    WithRanks({.ranks = 3, .expert_parallel = shared}, [&](Engine& front) {
      front.HoldAdmission(true);
      front.SubmitAll(std::vector(3, SmallRequest(5, 2)), sink);
      usleep(200'000);
      EXPECT_EQ(tokens, 0);
      EXPECT_EQ(front.Stats().waiting, 3);
      front.HoldAdmission(false);
      ended.wait();
    });
    EXPECT_EQ(tokens, 3 * 2);
  }
}

// GLM's draft layer has experts, which the two that make no drafts must still serve.
TEST_F(RanksTest, OneRankDraftsWhileAnotherDoesNotAndAThirdIsHeld) {
  const DummyModel glm(kSmallGlm);
  EngineOptions options = glm.options();
  std::vector requests = {SmallRequest(9, 40), SmallRequest(9, 2, 1), SmallRequest(9, 2, 2)};
  for (Request& request : requests) request.sampling.seed = 1;
  const auto reference = Complete(*MakeEngine(options), requests);
  options.parallel = {.ranks = 3, .expert_parallel = true};
  options.speculation = {.drafts = 2, .model_drafts = 2, .adaptive = false};
  const RankEngines engines(options);
  engines[2].HoldAdmission(true);
  std::atomic<bool> drafting = true;
  OnEachRank(3, [&](int rank) {
    do {
      const Completion got = Complete(engines[rank], {requests[rank]})[0][0];
      const Completion& expected = reference[rank][0];
      EXPECT_TRUE(got.tokens == expected.tokens && got.trace == expected.trace) << rank;
      EXPECT_EQ(got.drafts.proposed > 0, rank == 0);
    } while (rank == 1 && drafting);
    if (rank != 0) return;
    drafting = false;
    EXPECT_EQ(engines[2].Stats().steps, 0);
    engines[2].HoldAdmission(false);
  });
}

// A probe finds that every draft is wrong, and the next is at least 32 steps away.
TEST_F(RanksTest, RanksThatStepTogetherLearnTogetherWhetherDraftsPay) {
  options_.speculation = {.drafts = 1, .proposer = [](auto, int) { return std::vector{8}; }};
  Request request = SmallRequest(5, 12);
  request.sampling.logit_bias = {{7, 100}};
  for (const bool shared : {false, true}) {
    options_.parallel = {.ranks = 2, .expert_parallel = shared};
    const RankEngines engines(options_);
    EXPECT_GT(Complete(engines[0], {request})[0][0].drafts.proposed, 0);
    EXPECT_EQ(Complete(engines[1], {request})[0][0].drafts.proposed == 0, shared);
  }
}

TEST_F(RanksTest, SlabsAreNoLargerThanAStepCanFill) {
  options_.max_num_batched_tokens = 50;
  for (const auto& [asked, capacity] : {std::pair{65'536, 64}, {20, 20}}) {
    options_.parallel = {.ranks = 2, .expert_parallel = true};
    options_.parallel.max_dispatch_tokens = asked;
    EXPECT_EQ(RankEngines(options_)[0].info().shape.exchange.capacity, capacity);
  }
}

TEST_F(RanksTest, RanksWithPortsOfTheirOwnDrawDifferentSeeds) {
  options_.seed = 1;
  options_.parallel.ranks = 2;
  const RankEngines engines(options_);
  const auto roll_out = [](Engine& engine) { return Complete(engine, {SmallRequest(5, 9)})[0][0]; };
  EXPECT_FALSE(roll_out(engines[0]).tokens == roll_out(engines[1]).tokens);
}

// Like a device that was cut off, it does not throw.
class WatchedTransport final : public Transport {
 public:
  WatchedTransport(Transport& inner, std::function<void(int)> after_hop)
      : inner_(inner), after_hop_(std::move(after_hop)) {}

  void Hop(std::span<const Transfer> transfers) override {
    inner_.Hop(transfers);
    after_hop_(++hops_);
  }
  void Stop() override {}

 private:
  Transport& inner_;
  std::function<void(int)> after_hop_;
  int hops_ = 0;
};

// Rank 1's step fails the group, hangs until the request has failed, and then yields a token.
TEST_F(RanksTest, NothingIsCommittedOnceTheGroupHasFailed) {
  options_.parallel = {.ranks = 2, .expert_parallel = true};
  std::latch request_failed(1);
  const auto groups = MakeGroups(2);
  const auto transports = MakeThreadTransports(2);
  WatchedTransport watched(*transports[1], [&](int hops) {
    if (hops < 2 * 2 * 2) return;  // Two steps of two layers, there and back.
    groups[1]->Fail("cut off");
    request_failed.wait();
  });
  std::unique_ptr<Engine> front, second;
  OnEachRank(2, [&](int rank) {
    if (rank == 1) second = MakeRankEngine(options_, groups[1], &watched);
    if (rank == 1) return;
    front = MakeFront(MakeRankEngine(options_, groups[0], transports[0].get()), groups[0]);
  });
  const std::jthread serving([&] { ServeFront(*second, *groups[1]); });
  EXPECT_EQ(Complete(*front, {SmallRequest(5, 1)})[0][0].tokens.size(), 1);
  const Completion failed = Complete(*front, {SmallRequest(5, 1)})[0][0];
  request_failed.count_down();
  EXPECT_THAT(failed.finish->error, HasSubstr("rank 1: cut off"));
  EXPECT_THAT(front->Fault().value(), HasSubstr("rank 1: cut off"));
  EXPECT_THROW(Complete(*front, {SmallRequest(5, 1)}), EngineFailedError);
  while (second->Stats().waiting > 0) usleep(1000);
  EXPECT_EQ(second->Stats().generated_tokens, 0);
}

TEST_F(RanksTest, RanksThatDifferAreRefusedByName) {
  const DummyModel other(kSmallGlm);
  const std::filesystem::path placement = options_.model / "placement.json";
  WriteFile(placement, R"({"layers": [[[0], [1, 2, 3, 4, 5, 6]], [[0], [1, 2, 3, 4, 5, 6]]]})");
  using Options = EngineOptions;
  const std::pair<const char*, std::function<void(Options&)>> changes[] = {
      {"config.json", [&](Options& o) { o.model = other.options().model; }},
      {"--quantization is wint8 on rank 1", [](Options& o) { o.quantization = "wint8"; }},
      {"--quant-group-size", [](Options& o) { o.quant_group_size = 128; }},
      {"--enable-expert-parallel", [](Options& o) { o.parallel.expert_parallel = false; }},
      {"--use-internode-ll-two-stage", [](Options& o) { o.parallel.two_stage = true; }},
      {"--ranks-per-node", [](Options& o) { o.parallel.ranks_per_node = 1; }},
      {"--max-dispatch-tokens", [](Options& o) { o.parallel.max_dispatch_tokens = 8; }},
      {"--expert-placement", [&](Options& o) { o.parallel.expert_placement = placement; }},
      {"--max-num-seqs", [](Options& o) { o.max_num_seqs = 3; }},
      {"--speculative-config", [](Options& o) { o.speculation.drafts = 1; }},
      {"adaptive", [](Options& o) { o.speculation.adaptive = false; }},
      {"--max-total-tokens", [](Options& o) { o.max_total_tokens = 0; }},  // Rank 1's own fault.
  };
  options_.quantization = "w4afp8";
  options_.parallel = {.ranks = 2, .expert_parallel = true};
  for (const auto& [name, change] : changes) {
    const auto groups = MakeGroups(2);
    OnEachRank(2, [&](int rank) {
      Options options = options_;
      if (rank == 1) change(options);
      EXPECT_THAT([&] { MakeRankEngine(options, groups[rank]); },
                  ThrowsMessage<Error>(HasSubstr(name)));
    });
  }
}

}  // namespace
}  // namespace waybill
