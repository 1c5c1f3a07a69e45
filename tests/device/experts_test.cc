// Routing, the experts and their sum.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "rig.h"
#include "scheme_fixture.h"
#include "tolerances.h"

namespace waybill {
namespace {

std::vector<ExpertId> ToIds(const Row& route) { return {route.begin(), route.end()}; }

bool AreDistinctExperts(const Row& route, int experts) {
  return std::set(route.begin(), route.end()).size() == route.size() &&
         std::ranges::max(route) < experts;
}

Rows RouteEachToken(Rig& rig, const MoeBlock& block) {
  std::vector<TokenId> tokens(rig.shape().vocabulary);
  std::iota(tokens.begin(), tokens.end(), 0);
  return rig.Routes(PrefillStep(tokens), block.moe_layer);
}

// At a near-tie the device's own choice stands, if it is a valid one.
Rows ExpectedRoutes(Rig& rig, const MoeBlock& block) {
  const Rows chosen = RouteEachToken(rig, block);
  Rows expected;
  int near_ties = 0;
  for (TokenId token = 0; token < rig.shape().vocabulary; ++token) {
    const PlainRoute route = rig.plain().Route(block, rig.Input(token));
    const bool stands = route.near_tie && AreDistinctExperts(chosen.at(token), rig.shape().experts);
    expected.push_back(stands ? chosen[token] : Row(route.experts.begin(), route.experts.end()));
    near_ties += route.near_tie ? 1 : 0;
  }
  EXPECT_LE(near_ties, rig.shape().vocabulary / 5) << "these weights test too little";
  return expected;
}

// The gate's weights are checked through what the experts add.
void ExpectFormula(Backend backend, Rig& rig, const MoeBlock& block) {
  const DecoderShape& shape = rig.shape();
  const std::string context =
      fmt::format("hidden {}, {} of {} experts of width {}, shared {}", shape.hidden, shape.top_k,
                  shape.experts, shape.expert_width, shape.dense_width);
  rig.Bind([block](Operations& operations) { RunMoe(operations, block); });
  const Rows routes = ExpectedRoutes(rig, block);
  Mismatches mismatches;
  CheckAtEachRowCount([&](const Step& step) { return rig.Routes(step, block.moe_layer); }, routes,
                      {}, context + ", routes", mismatches);
  ASSERT_TRUE(mismatches.empty()) << mismatches.text();

  Rows additions;
  for (TokenId token = 0; token < shape.vocabulary; ++token) {
    additions.push_back(rig.plain().RunExperts(block, rig.Input(token), ToIds(routes[token])));
  }
  CheckAtEachRowCount([&](const Step& step) { return rig.Additions(step); }, additions,
                      MlpTolerance(backend, shape.quantization.experts), context, mismatches);
  EXPECT_TRUE(mismatches.empty()) << mismatches.text();
}

TEST_P(SchemeTest, RoutedExpertsMatchTheFormula) {
  struct Case {
    int hidden, experts, top_k, width;
  };
  for (const auto [hidden, experts, top_k, width] :
       {Case{256, 4, 1, 128}, {200, 6, 3, 200}, {48, 3, 2, 1400}, {1400, 3, 1, 48}}) {
    Rig rig(device(), WithExperts(SmallShape(hidden, quantization()), experts, top_k, width, 0));
    ExpectFormula(backend(), rig, rig.MakeMoe({}, 0));
  }
}

TEST_P(SchemeTest, PublishedWidthsMatchTheFormula) {
  for (const auto [hidden, width] : {std::array{3584, 48}, {48, 5472}, {48, 10944}}) {
    DecoderShape shape = WithExperts(SmallShape(hidden, quantization()), 2, 1, width, 0);
    shape.vocabulary = 6;
    Rig rig(device(), shape);
    ExpectFormula(backend(), rig, rig.MakeMoe({}, 0));
  }
}

TEST_P(SchemeTest, TheDownProjectionAloneMayBeRotatedInLongerRuns) {
  for (const auto [rotation, width] : {std::array{256, 768}, {512, 1024}}) {
    Quantization schemes = quantization();
    schemes.experts.rotation = 0;
    schemes.down_rotation = rotation;
    Rig rig(device(), WithExperts(SmallShape(48, schemes), 3, 2, width, 144));
    ExpectFormula(backend(), rig, rig.MakeMoe({}, 144));
  }
}

TEST_P(SchemeTest, SharedExpertsAreAddedAfterTheRoutedOnes) {
  Rig rig(device(), WithExperts(SmallShape(200, quantization()), 5, 2, 48, 144));
  ExpectFormula(backend(), rig, rig.MakeMoe({.scale = 2.5f}, 144));
}

TEST_P(SchemeTest, AllRowsMayChooseTheSameExpertsOneOfWhichIsZero) {
  Rig rig(device(), WithExperts(SmallShape(48, quantization()), 8, 2, 48, 0));
  MoeBlock block = rig.MakeMoe({.gate = Gate::kSigmoid}, 0);
  block.router.bias = rig.weights().MakeVector(8, 0, 0);
  const std::array<float, 8> bias = {0, 0, 2, 0, 0, 0, 0, 4};
  rig.weights().Store(block.router.bias, HostValues{DType::kF32, bias.data()});
  rig.weights().Store(block.gate_up, 2, 1, std::vector<float>(Product(48, 48)));
  ExpectFormula(backend(), rig, block);
  EXPECT_EQ(RouteEachToken(rig, block), Rows(rig.shape().vocabulary, {7, 2}));
}

class RoutingTest : public BackendTest {
 protected:
  void MakeBlock(int experts, int top_k, const Router& rules, int hidden = 200) {
    DecoderShape shape = WithExperts(SmallShape(hidden), experts, top_k, 48, 0);
    shape.vocabulary = 150;
    block_ = rig_.emplace(device(), shape).MakeMoe(rules, 0);
  }

  void AddBias(float mean, float deviation) {
    block_.router.bias = rig().weights().MakeVector(rig().shape().experts, mean, deviation);
  }

  void Check() { ExpectFormula(backend(), rig(), block_); }
  Rig& rig() { return *rig_; }
  const MoeBlock& block() const { return block_; }

 private:
  std::optional<Rig> rig_;
  MoeBlock block_;
};
INSTANTIATE_TEST_SUITE_P(, RoutingTest, EachBackend(), BackendName());

TEST_P(RoutingTest, SoftmaxWithoutNormalizing) {
  MakeBlock(33, 8, {.normalize = false, .scale = 2});
  Check();
}

TEST_P(RoutingTest, SoftmaxWithABiasThatChoosesButDoesNotWeigh) {
  MakeBlock(64, 6, {.least_sum = 1e-12f});
  AddBias(0, 0.02f);
  Check();
}

TEST_P(RoutingTest, ASmallSumIsRaisedToTheLeast) {
  MakeBlock(16, 2, {.least_sum = 0.45f});
  Check();
}

// In bf16, whose step there is 1/32, such biases would send nearly every token elsewhere.
TEST_P(RoutingTest, SigmoidWithBiasesNearSeven) {
  MakeBlock(160, 8, {.gate = Gate::kSigmoid, .scale = 2.5f});
  AddBias(6.95f, 0.05f);
  Check();
}

TEST_P(RoutingTest, OnlyTheBestRunsAreChosenFrom) {
  for (const auto [experts, runs, kept_runs] : {std::array{96, 8, 3}, {12, 6, 2}, {80, 2, 1}}) {
    MakeBlock(experts, 4, {.gate = Gate::kSigmoid, .runs = runs, .kept_runs = kept_runs}, 48);
    AddBias(-1, 0.1f);  // All values are then negative, so a mask of zero would win.
    Check();
  }
}

TEST_P(RoutingTest, HundredsOfExperts) {
  for (const auto [experts, top_k] : {std::array{512, 10}, {1024, 16}}) {
    MakeBlock(experts, top_k, {}, 48);
    Check();
  }
}

TEST_P(RoutingTest, EveryExpertIsChosen) {
  MakeBlock(5, 5, {});
  Check();
}

TEST_P(RoutingTest, TiesGoToTheLowerId) {
  for (const bool biased : {false, true}) {
    MakeBlock(70, 12, {}, 48);
    if (biased) AddBias(0.25f, 0);
    std::vector<float> router = rig().weights().values(block().router.weights);
    for (size_t i = 0; i < router.size(); ++i) router[i] = router[i % Product(7, 48)];
    rig().weights().Store(block().router.weights, 0, 0, router);
    Check();
  }
}

TEST_P(RoutingTest, TheRouterMayBeStoredFromAnyType) {
  MakeBlock(10, 2, {}, 1400);
  const std::vector<float> router = rig().weights().values(block().router.weights);
  const TypedValues half(DType::kF16, router);
  const TypedValues brain(DType::kBf16, router);
  for (const Values& values : {Values(half.view()), {brain.view()}, {RandomValues{3, 0, 0.03f}}}) {
    rig().weights().Store(block().router.weights, 0, 0, values);
    Check();
  }
}

TEST_P(SchemeTest, ARowOfNanGetsValidExpertsAndHarmsNoOther) {
  Rig rig(device(), WithExperts(SmallShape(48, quantization()), 12, 4, 48, 48));
  MoeBlock block = rig.MakeMoe({.gate = Gate::kSigmoid, .runs = 3, .kept_runs = 2}, 48);
  block.router.bias = rig.weights().MakeVector(12, 0, 0.1f);
  rig.Bind([&](Operations& operations) { RunMoe(operations, block); });
  const Step step = PrefillStep({1, 2, 9, 3, 4});
  Rows before = rig.Residuals(step);

  rig.Poison(9);
  EXPECT_PRED2(AreDistinctExperts, rig.Routes(step, block.moe_layer).at(2), 12);
  Rows after = rig.Residuals(step);
  before.erase(before.begin() + 2);
  after.erase(after.begin() + 2);
  EXPECT_EQ(Mismatch(after, before, {}), "");
}

}  // namespace
}  // namespace waybill
