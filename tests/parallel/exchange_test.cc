// Experts on several ranks give what they give on one, bit for bit.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <set>

#include "exchange_fixture.h"
#include "support/safetensors_writer.h"

namespace waybill {
namespace {

using testing::Each;
using testing::HasSubstr;

class ExchangeTest : public ExchangeFixture {};
INSTANTIATE_TEST_SUITE_P(, ExchangeTest, EachBackend(), BackendName());

TEST_P(ExchangeTest, EveryTopologyAndPlacement) {
  Use({});
  const std::array<int, 3> topologies[] = {{2, 1, 1}, {2, 1, 2}, {2, 2, 2}, {3, 3, 1},
                                           {3, 1, 2}, {4, 2, 1}, {4, 2, 2}, {6, 2, 2},
                                           {6, 3, 2}, {8, 8, 1}, {8, 4, 2}, {8, 2, 2}};
  for (const auto [ranks, ranks_per_node, stages] : topologies) {
    const Topology topology = {ranks, ranks_per_node, stages, kCapacity};
    ExpectAsOneRank({topology});
    for (const int copies : {0, 4}) {
      SCOPED_TRACE(fmt::format("shuffled, with {} copies a rank", copies));
      ExpectAsOneRank({topology, Shuffled(shape(), ranks, copies)});
    }
  }
}

TEST_P(ExchangeTest, EveryKindOfRowAndGroupSize) {
  const std::pair<const char*, int> schemes[] = {
      {"bf16", 0},           {"wint4", 0},           {"w4afp8", -1}, {"w4afp8", 128},
      {"block_wise_fp8", 0}, {"block_wise_fp8", -1}, {"w4a8", -1},   {"w8a8", 128}};
  for (const auto& [name, group_size] : schemes) {
    SCOPED_TRACE(fmt::format("{}, group size {}", name, group_size));
    for (const Widths& widths :
         {Widths(), {.hidden = 3584, .experts = 4, .top_k = 2, .expert = 16, .layers = 1}}) {
      Use(widths, WholeDecoder(), ParseQuantization(name, group_size));
      ExpectAsOneRank({{3, 1, 1, kCapacity}});
      ExpectAsOneRank({kTwoByTwo});
    }
  }
}

TEST_P(ExchangeTest, HundredsOfExpertsAndTheMostChoices) {
  for (const auto [experts, top_k] : {std::array{512, 10}, {16, 16}, {9, 1}}) {
    Use({.hidden = 48, .experts = experts, .top_k = top_k, .expert = 16, .layers = 1},
        WholeDecoder(), {});
    ExpectAsOneRank({{8, 4, 2, kCapacity}});
    ExpectAsOneRank({{6, 3, 2, kCapacity}, Shuffled(shape(), 6, 3)});
  }
}

TEST_P(ExchangeTest, MoreRanksThanExperts) {
  Use({.experts = 3, .top_k = 2});
  ExpectAsOneRank({{8, 4, 2, kCapacity}, Shuffled(shape(), 8, 1)});
}

TEST_P(ExchangeTest, AllTokensMayGoToOneRank) {
  static constexpr std::array<float, 16> kBias = {0, 0, 0, 0, 0, 0, 0, 0, 9, 9, 9, 9};
  Use({.experts = 16, .layers = 1}, ExpertsAlone([](const std::string& name, const Slot& slot) {
        return name.ends_with("bias") ? Values(HostValues{DType::kF32, kBias.data()}) : slot.dummy;
      }));
  for (const int stages : {1, 2}) {
    const GroupRun run = ExpectAsOneRank({{4, 2, stages, kCapacity}});
    EXPECT_THAT(run.outcomes.at(0).at(0).routes, Each(testing::AnyOf(8, 9, 10, 11)));
  }
}

// Experts 0, 1, 2, 3 and 5 give 1, 256, 1, 1 and -256. That is 3 exactly, and 0 from the left.
TEST_P(ExchangeTest, TheTreeGivesOneWhereverItIsCut) {
  const auto fill = [](const std::string& name, const Slot& /*slot*/) -> std::optional<Values> {
    static constexpr std::array<float, 6> kBias = {1, 1, 1, 1, 0, 1};
    constexpr std::array<float, 6> kOutputs = {1, 256, 1, 1, 64, -256};
    if (name.ends_with("bias")) return HostValues{DType::kF32, kBias.data()};
    if (name.ends_with("mlp.gate.weight")) return std::nullopt;
    // On a row of ones, SwiGLU gives 32 * (1 / 32).
    if (name.ends_with("gate_proj.weight")) return RandomValues{.mean = 32.0f / 128};
    if (name.ends_with("up_proj.weight")) return RandomValues{.mean = 1.0f / 32 / 128};
    for (size_t expert = 0; expert < kOutputs.size(); ++expert) {
      if (!name.ends_with(fmt::format(".{}.down_proj.weight", expert))) continue;
      return RandomValues{.mean = kOutputs[expert] / 128};
    }
    return RandomValues{.mean = 1};
  };
  Use({.hidden = 128, .experts = 6, .top_k = 5, .expert = 128, .layers = 1, .shared = 0},
      ExpertsAlone(fill), {});
  for (const Spread& spread : {Spread{{2, 1, 1, kCapacity}},
                               {{3, 1, 1, kCapacity}},
                               {{6, 2, 2, kCapacity}},
                               {kTwoByTwo, {{{0, 5}, {3}, {1, 4}, {2}}}}}) {
    const GroupRun run = ExpectAsOneRank(spread);
    // The residual is the embedding and the sum.
    EXPECT_THAT(run.outcomes.at(0).at(0).residual_bits, Each(std::bit_cast<uint32_t>(1.0f + 1.0f)));
  }
}

TEST_P(ExchangeTest, RanksDraftDifferentNumbersOfTokens) {
  Use({}, WholeDecoder(), ParseQuantization("w4afp8"), /*draft=*/true);
  const auto step = [&](int rows, int drafts) { return PromptStep(shape(), rows, rows, drafts); };
  const std::vector<GroupStep> steps = {{step(5, 3), step(14, 1), step(3, 0), step(0, 0)},
                                        {step(2, 0), step(0, 0), step(0, 0), step(1, 0)},
                                        {step(0, 0), step(4, 2), step(6, 2), step(7, 2)}};
  ExpectAsOneRank({{4, 4, 1, kCapacity}}, steps);
  ExpectAsOneRank({kTwoByTwo, Shuffled(shape(), 4, 2)}, steps);
}

TEST_P(ExchangeTest, ARowOfNanHarmsNoOther) {
  constexpr int kHidden = Widths().hidden;
  std::vector<float> table(Product(kVocabulary, kHidden), 3e38f);  // Token 0 overflows.
  for (size_t i = kHidden; i < table.size(); ++i) table[i] = RandomValues{1, 0, 1}.At(i);
  const auto fill = [&](const std::string& name, const Slot& slot) -> Values {
    if (name == "model.embed_tokens.weight") return HostValues{DType::kF32, table.data()};
    return slot.dummy;
  };
  Use({.layers = 1}, ExpertsAlone(fill));
  config().shape.embedding_scale = 2;
  GroupStep step = EvenStep(shape(), 4, 5);
  step[2].tokens[0] = 0;
  const GroupRun run = ExpectAsOneRank({kTwoByTwo}, {step});
  EXPECT_TRUE(std::isnan(std::bit_cast<float>(run.outcomes.at(2).at(0).residual_bits.at(0))));
}

TEST_P(ExchangeTest, OverUcx) {
  Use({});
  ExpectAsOneRank({kTwoByTwo, {}, Wire::kUcxSharedMemory});
  ExpectAsOneRank({{3, 1, 1, kCapacity}, Shuffled(shape(), 3, 2), Wire::kUcxTcp});
}

TEST_P(ExchangeTest, EachRankLoadsOnlyItsExpertsFromEitherFormOfCheckpoint) {
  Use({.experts = 8, .shared = 0});
  const size_t all_bytes = WeightBytes(device(), config());
  ModelConfig quarter = config();
  quarter.shape.exchange = PlanExchange(shape(), {}, kTwoByTwo, 1);
  const auto arena = device().Allocate(ArenaTag::kWeights, all_bytes);
  ArenaLayout layout(arena->data());
  const WeightTable table = MakeWeightTable(config(), LayOutWeights(device(), config(), layout));
  Use({.experts = 2, .top_k = 2, .shared = 0});
  const size_t few_bytes = WeightBytes(device(), config());
  EXPECT_LT(WeightBytes(device(), quarter), few_bytes + (all_bytes - few_bytes) / 6);

  for (const bool fused : {false, true}) {
    FloatTensors tensors;
    for (const TensorEntry& entry : table.tensors) {
      const bool of_experts = entry.name.find(".experts.") != std::string::npos;
      if (of_experts && (entry.slots > 1) != fused) continue;
      FloatTensor& tensor = tensors[entry.name] = {entry.shape};
      for (const Slot& slot : std::span(table.slots).subspan(entry.first_slot, entry.slots)) {
        for (size_t i = 0; i < slot.elements(); ++i) tensor.values.push_back(slot.dummy.At(i));
      }
    }
    WriteSafetensors(folder() / "model.safetensors", tensors);
    Use({.experts = 8, .shared = 0}, WholeDecoder(folder()));
    ExpectAsOneRank({kTwoByTwo, Shuffled(shape(), 4, 2)});
  }
}

// Rank 1 hears something else than was sent, in each of a layer's four hops.
TEST_P(ExchangeTest, ABadHeaderFailsTheStep) {
  Use({});
  const std::function<void(SlabHeader&)> faults[] = {
      [](SlabHeader& header) { ++header.step; }, [](SlabHeader& header) { ++header.visit; },
      [](SlabHeader& header) { header.count = 1 << 30; },
      [](SlabHeader& header) { header.count = -1; }};
  for (int bad_hop = 0; bad_hop < 4; ++bad_hop) {
    for (const auto& fault : faults) {
      const Tamper tamper = [&](int rank, int hop, std::span<std::byte> slab) {
        if (rank == 1 && hop == bad_hop) fault(*reinterpret_cast<SlabHeader*>(slab.data()));
      };
      const GroupRun run =
          Run({.topology = kTwoByTwo, .tamper = tamper}, {EvenStep(shape(), 4, 5)});
      EXPECT_THAT(run.errors[1], HasSubstr("out of step")) << "hop " << bad_hop;
    }
  }
}

// A GPU cannot stop at once: it clamps them, and must only stay within its memory.
TEST_P(ExchangeTest, ImpossibleExpertsAndSourcesAreContained) {
  Use({});
  const RecordLayout record(shape().hidden, shape().top_k, shape().quantization.experts);
  for (const auto [offset, value] :
       {std::array{record.experts, 0xff}, {record.experts, 0}, {record.source, 0xff}}) {
    const Tamper tamper = [&](int rank, int hop, std::span<std::byte> slab) {
      const size_t size = offset == record.source ? 2 : Product(2, shape().top_k);
      if (rank == 1 && hop == 0) std::memset(&slab[sizeof(SlabHeader) + offset], value, size);
    };
    const GroupRun run = Run({.topology = kTwoByTwo, .tamper = tamper}, {EvenStep(shape(), 4, 5)});
    if (backend() == Backend::kCuda && run.errors[1].empty()) continue;
    EXPECT_THAT(run.errors[1], HasSubstr("out of step"));
  }
}

TEST_P(ExchangeTest, DisconnectEndsAStepThatWaitsForASilentRank) {
  Use({});
  const Transports transports = MakeThreadTransports(2);
  std::array<std::optional<Rank>, 2> ranks;
  ASSERT_THAT(ErrorsOfRanks(2,
                            [&](int rank) {
                              ModelConfig own = config();
                              own.shape.exchange = PlanExchange(shape(), {}, {2, 1, 1, 4}, rank);
                              ranks[rank].emplace(backend(), own, WholeDecoder(),
                                                  &*transports[rank]);
                            }),
              Each(""));
  const GroupStep step = EvenStep(shape(), 2, 3);
  const auto errors = ErrorsOfRanks(2, [&](int thread) {
    if (thread == 1) return ranks[0]->executor().Disconnect();
    ranks[0]->Run(WithLoads(step[0], step));
  });
  EXPECT_THAT(errors, testing::ElementsAre(testing::Ne(""), ""));
}

// Uniform routing, through experts of zeros. Returns the bytes between nodes for each token.
class TrafficTest : public ExchangeFixture {
 protected:
  double NetworkBytes(int hidden, int top_k, int group_size, const Topology& topology) {
    const auto fill = [](const std::string& name, const Slot& slot) -> std::optional<Values> {
      const bool routes = name.find("embed") != std::string::npos ||
                          name.ends_with("norm.weight") || name.ends_with("mlp.gate.weight");
      return routes ? std::optional<Values>(slot.dummy) : std::nullopt;
    };
    Use({.hidden = hidden, .experts = 64, .top_k = top_k, .expert = 16, .layers = 1, .shared = 0},
        ExpertsAlone(fill), ParseQuantization("w4afp8", group_size));
    const auto [ranks, per_node, stages, rows] = topology;
    const GroupRun run = Run({topology}, {EvenStep(shape(), ranks, rows)});
    EXPECT_THAT(run.errors, Each(""));

    std::array<int64_t, 2> counted = {};  // Between nodes, and within them.
    std::array<int64_t, 2> reported = {};
    std::array<int64_t, 2> trips = {};
    for (int from = 0; from < ranks; ++from) {
      for (int to = 0; to < ranks; ++to) {
        counted[from / per_node == to / per_node] += run.counted_bytes[from][to];
      }
      for (const int stage : {0, 1}) reported[stage] += run.reported_bytes[from][stage];
      CountTrips(run.outcomes.at(from).at(0).routes, from, topology, trips);
    }
    EXPECT_EQ(reported, counted);
    if (backend() == Backend::kCpu) {  // Only the filled part of a slab is sent.
      const int scales = group_size == -1 ? 4 : hidden / 32;
      const int trip = RoundUp(hidden + scales + 6 * top_k + 2, 16) + 2 * hidden;
      EXPECT_EQ(counted[0], trips[0] * trip + 2L * 16 * ranks * (ranks / per_node - 1));
      EXPECT_EQ(counted[1], trips[1] * trip + 2L * 16 * ranks * (per_node - 1));
    }
    return static_cast<double>(counted[0]) / (ranks * rows);
  }

 private:
  // A token goes once to each other node that it needs, and then to each rank but the relay.
  void CountTrips(std::span<const ExpertId> routes, int source, const Topology& topology,
                  std::array<int64_t, 2>& trips) const {
    const int per_node = topology.ranks_per_node;
    for (; !routes.empty(); routes = routes.subspan(shape().top_k)) {
      std::array<std::set<int>, 2> stops;
      for (const ExpertId expert : routes.first(shape().top_k)) {
        const int rank = expert * topology.ranks / shape().experts;
        if (rank / per_node != source / per_node) stops[0].insert(rank / per_node);
        if (rank % per_node != source % per_node) stops[1].insert(rank);
      }
      for (const int stage : {0, 1}) trips[stage] += std::ssize(stops[stage]);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, TrafficTest, EachBackend(), BackendName());

TEST_P(TrafficTest, Ernie300BOnTwoNodesSendsAThirdOfWhatDeepEpDoes) {
  constexpr double kDeepEp = 8 * (1.0 / 2) * (16 + 8192 + 16 + 2 * 8192);
  const double bytes = NetworkBytes(8192, 8, -1, {4, 2, 2, 16});
  RecordProperty("bytes_per_token", static_cast<int>(bytes));
  EXPECT_LE(bytes, kDeepEp / 3);
}

// Paddle's two stages send 20 kB of it; whole slabs make that 23.
TEST_P(TrafficTest, Ernie21BOnFourNodesSendsWhatTheFormulaSays) {
  EXPECT_NEAR(NetworkBytes(2560, 6, 128, {8, 2, 2, 32}), backend() == Backend::kCpu ? 20e3 : 23e3,
              1e3);
}

}  // namespace
}  // namespace waybill
