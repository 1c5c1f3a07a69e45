#include "parallel/placement.h"

#include <gmock/gmock.h>

#include <array>
#include <set>

#include "base/files.h"
#include "support/file_errors.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

DecoderShape Model(int experts, int top_k = 2, int moe_layers = 1) {
  return {.moe_layers = moe_layers, .experts = experts, .top_k = top_k};
}

// One field of each expert's home in the first layer.
std::vector<int> Column(const ExchangeShape& exchange, int experts, int source,
                        uint16_t ExpertHome::* field) {
  std::vector<int> column(experts);
  for (int e = 0; e < experts; ++e) column[e] = exchange.homes[source * experts + e].*field;
  return column;
}

Placement Read(std::string_view json, const DecoderShape& model, int ranks) {
  const TemporaryDirectory folder;
  WriteFile(folder.path() / "placement.json", json);
  return ReadPlacement(folder.path() / "placement.json", model, ranks);
}

TEST(PlacementTest, PowersOfTwoFollowTheTreeAndOtherCountsTakeBlocks) {
  EXPECT_EQ(DefaultPlacement(Model(7), 4), (Placement{{{0}, {1, 2}, {3, 4}, {5, 6}}}));
  EXPECT_EQ(DefaultPlacement(Model(7), 3), (Placement{{{0, 1}, {2, 3}, {4, 5, 6}}}));
}

TEST(PlacementTest, ByDefaultEveryRankAndNodeOfAPowerOfTwoRepliesWithOneRow) {
  for (const int experts : {64, 65, 70, 96, 127, 160, 1024}) {
    for (int ranks = 2; ranks <= 64; ranks *= 2) {
      const ExchangeShape exchange = PlanExchange(Model(experts, 8), {}, {ranks, 2, 2}, 0);
      EXPECT_EQ(exchange.rank_replies, 1) << experts << " on " << ranks;
      EXPECT_EQ(exchange.node_replies, 1) << experts << " on " << ranks;
    }
  }
}

TEST(PlacementTest, NinetySixExpertsOnThreeNodesHaveCoversOfFourSixAndThree) {
  const ExchangeShape exchange = PlanExchange(Model(96, 8), {}, {6, 2, 2}, 0);
  std::array<std::set<int>, 3> covers;
  for (const ExpertHome& home : exchange.homes) covers[home.rank / 2].insert(home.node_subtree);
  EXPECT_THAT(covers, ElementsAre(ElementsAre(0, 24, 30, 31), ElementsAre(32, 33, 36, 48, 60, 63),
                                  ElementsAre(64, 66, 72)));
  EXPECT_EQ(exchange.node_replies, 6);
  EXPECT_EQ(PlanExchange(Model(96, 4), {}, {6, 2, 2}, 0).node_replies, 4);
}

TEST(PlacementTest, MovingExpertsWithinANodeAddsNothingOnTheNetwork) {
  const Placement moved = {{{0, 2}, {1, 3}, {4, 7}, {5, 6}}};
  const ExchangeShape exchange = MakeExchangeShape(Model(8), moved, {4, 2, 2}, 0);
  EXPECT_EQ(exchange.rank_replies, 2);
  EXPECT_EQ(exchange.node_replies, 1);
}

TEST(PlacementTest, ASourceUsesItsOwnCopyThenItsNodesAndSourcesShareTheRest) {
  const Placement copied = {{{0, 1}, {0, 2}, {1, 3}, {3}}};
  const ExchangeShape exchange = MakeExchangeShape(Model(4), copied, {4, 2, 2}, 3);
  EXPECT_THAT(Column(exchange, 4, 0, &ExpertHome::rank), ElementsAre(0, 0, 1, 2));
  EXPECT_THAT(Column(exchange, 4, 1, &ExpertHome::rank), ElementsAre(1, 0, 1, 3));
  EXPECT_THAT(Column(exchange, 4, 2, &ExpertHome::rank), ElementsAre(0, 2, 1, 2));
  EXPECT_THAT(Column(exchange, 4, 3, &ExpertHome::rank), ElementsAre(1, 2, 1, 3));
  EXPECT_THAT(Column(exchange, 4, 3, &ExpertHome::slot), ElementsAre(0, 0, 1, 0));
  EXPECT_EQ(exchange.held_experts, 1);
}

TEST(PlacementTest, TheHashTellsAllButTheRankApart) {
  const auto hash = [](const Placement& placement, const Topology& topology, int rank = 0) {
    return HashExchange(MakeExchangeShape(Model(3), placement, topology, rank));
  };
  const Placement usual = {{{0}, {1, 2}}};
  EXPECT_EQ(hash(usual, {2, 1, 1, 8}), hash(usual, {2, 1, 1, 8}, 1));
  const std::set hashes = {hash(usual, {2, 1, 1, 8}), hash(usual, {2, 2, 1, 8}),
                           hash(usual, {2, 1, 2, 8}), hash(usual, {2, 1, 1, 9}),
                           hash({{{1, 2}, {0}}}, {2, 1, 1, 8})};
  EXPECT_EQ(hashes.size(), 5);
}

TEST(PlacementTest, FlagsThatCannotWorkAreNamed) {
  const auto refused = [](const DecoderShape& model, const Topology& topology, const char* part) {
    EXPECT_THAT([&] { PlanExchange(model, {}, topology, 0); },
                testing::ThrowsMessage<ConfigError>(HasSubstr(part)));
  };
  refused({}, {2, 1}, "no experts");
  refused(Model(4), {8, 1}, "only 4 experts");
  refused(Model(4), {0, 1}, "--data-parallel-size is 0");
  refused(Model(4), {4, 3}, "--ranks-per-node is 3");
  refused(Model(4), {4, 0}, "--ranks-per-node is 0");
  refused(Model(4), {4, 2, 1, 0}, "--max-dispatch-tokens is 0");
}

TEST(PlacementFileTest, MovesAndCopiesExpertsByLayer) {
  const std::string_view json = R"({"layers": [[[2, 0], [1, 2]], [[1], [0, 2]]]})";
  const LayerPlacement first = {{0, 2}, {1, 2}};
  const LayerPlacement second = {{1}, {0, 2}};
  EXPECT_EQ(Read(json, Model(3, 2, 2), 2), (Placement{first, second}));
  EXPECT_EQ(Read(json, Model(3, 2, 1), 2), (Placement{first}));
  DecoderShape drafting = Model(3, 2, 1);
  drafting.draft_layers = 1;
  EXPECT_EQ(Read(json, drafting, 2), (Placement{first, second}));
  drafting.moe_layers = 2;
  EXPECT_EQ(Read(json, drafting, 2), (Placement{first, second, second}));
}

TEST(PlacementFileTest, FaultsAreNamedWithTheirPlace) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"{", "not valid JSON"},
      {"{}", "\"layers\" lists 0 layers"},
      {R"({"layers": [[], [], []]})", "lists 3 layers; list the model's 1"},
      {R"({"layers": [[[0, 1, 2]]]})", "layers[0] must hold a list of experts for each of the 2"},
      {R"({"layers": [[[0, 1, 2], []]]})", "layers[0][1] must list"},
      {R"({"layers": [[[0, 1], 2]]})", "layers[0][1] must list"},
      {R"({"layers": [[[0, 1], [3]]]})", "layers[0][1] holds 3"},
      {R"({"layers": [[[0, 1], [65538]]]})", "holds 65538"},
      {R"({"layers": [[[0, 1], [18446744073709551615]]]})", "holds 18446744073709551615"},
      {R"({"layers": [[[0, 1], [-1]]]})", "holds -1"},
      {R"({"layers": [[[0, 1], [1.5]]]})", "holds 1.5"},
      {R"({"layers": [[[0, 1], ["2"]]]})", "holds a JSON string"},
      {R"({"layers": [[[0, 1, 0], [2]]]})", "layers[0][0] lists expert 0 twice"},
      {R"({"layers": [[[0], [2]]]})", "layers[0] puts expert 1 on no rank"},
  };
  for (const auto& [json, part] : cases) {
    EXPECT_TRUE(FailsNaming([&] { Read(json, Model(3), 2); }, {"placement.json", part}));
  }
}

}  // namespace
}  // namespace waybill
