#include <gmock/gmock.h>
#include <sys/socket.h>

#include <atomic>
#include <thread>

#include "base/wire.h"
#include "parallel/group/pace.h"
#include "support/groups.h"

namespace waybill {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(WireTest, AValueComesBackWholeAndAnyPartOfItIsRefused) {
  struct Inner {
    std::string text;
    std::optional<int> number;
    bool operator==(const Inner&) const = default;
  };
  struct Outer {
    std::vector<Inner> inners;
    std::vector<double> flat;
    std::optional<Inner> absent;
    bool operator==(const Outer&) const = default;
  };
  const Outer value{{{std::string("a\0b", 3), 7}, {}}, {1.5, -2}};
  const std::string bytes = wire::Encode(value);
  EXPECT_TRUE(wire::Decode<Outer>(bytes) == value);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(wire::Decode<Outer>(bytes.substr(0, size)), Error) << size;
  }
  EXPECT_THROW(wire::Decode<Outer>(bytes + "x"), Error);
  EXPECT_THROW(wire::Decode<Outer>("\xff\xff\xff\xff"), Error);
}

// What each of these says, rank 0 first: its refusal, or "joined".
std::vector<std::string> Meet(const std::vector<GroupOptions>& callers,
                              Descriptor listener = Listen("127.0.0.1", 0)) {
  const int port = PortOf(listener);
  std::vector<std::string> outcomes(callers.size(), "joined");
  OnEachRank(std::ssize(callers), [&](int i) {
    GroupOptions options = callers[i];
    options.port = port;
    try {
      Rendezvous(options, i == 0 ? std::move(listener) : Descriptor());
    } catch (const ConfigError& error) {
      outcomes[i] = error.what();
    }
  });
  return outcomes;
}

TEST(RendezvousTest, StrayCallersAreDropped) {
  Descriptor listener = Listen("127.0.0.1", 0);
  const auto framed = [](const std::string& text) { return wire::Encode(text.size()) + text; };
  std::vector<std::string> noises = {"GET / HTTP/1.1\r\n\r\n", std::string(9000, '\xff'),
                                     framed(""), framed("waybill rank\n"),
                                     framed("waybill rank\n" + std::string(13, '\0'))};
  noises.resize(300);  // The rest stay silent.
  std::vector<Descriptor> strays;
  for (const std::string& noise : noises) {
    strays.push_back(Connect("127.0.0.1", PortOf(listener), Instant::max()));
    ASSERT_EQ(send(strays.back().number(), noise.data(), noise.size(), 0), std::ssize(noise));
  }
  EXPECT_THAT(Meet({{0, 3}, {1, 3}, {2, 3}}, std::move(listener)), Each("joined"));
}

TEST(RendezvousTest, EveryRankThatArrivedHearsWhyTheyAreRefused) {
  EXPECT_THAT(Meet({{.ranks = 2, .version = "1"}, {.rank = 1, .ranks = 2, .version = "2"}}),
              Each(HasSubstr(R"(version is "2" on rank 1 but "1" on rank 0)")));
  EXPECT_THAT(Meet({{0, 2}, {3, 4}}), Each(HasSubstr("--data-parallel-size is 4 on rank 3 but 2")));
  EXPECT_THAT(Meet({{0, 3}, {1, 3}, {1, 3}}), Each(HasSubstr("rank 1 arrived twice")));
  const std::chrono::milliseconds brief(1);
  EXPECT_THAT(Meet({{.ranks = 3, .timeout = brief}}), Each(HasSubstr("rank 1, 2 did not arrive")));
}

TEST(GroupTest, AllGetWhatEachGives) {
  const auto groups = MakeGroups(3);
  const std::vector<std::string> parts = {"a", "", std::string(5 << 20, 'c')};
  OnEachRank(3, [&](int rank) {
    EXPECT_TRUE(groups[rank]->Gather(parts[rank]) == parts);
    groups[rank]->Agree({{"--same", "1"}});
    EXPECT_THAT(
        [&] { groups[rank]->Agree({{"--same", "1"}, {"--odd", rank == 2 ? "on" : "off"}}); },
        ThrowsMessage<ConfigError>(HasSubstr("--odd is on on rank 2 but off on rank 0")));
  });
}

TEST(GroupTest, AFailureEndsEveryWaitWithItsCause) {
  const auto groups = MakeGroups(4);
  OnEachRank(4, [&](int rank) {
    Group& group = *groups[rank];
    const auto wait = [&] {
      if (rank == 3) group.Fail("lost");
      if (rank == 0) group.Gather("");
      for (;;) group.Rest();
    };
    EXPECT_THAT(wait, ThrowsMessage<Error>("rank 3: lost"));
    std::promise<std::string> heard;
    const auto late = group.Subscribe(
        Topic::kFailed, [&](int, const std::string& cause) { heard.set_value(cause); });
    EXPECT_EQ(heard.get_future().get(), "rank 3: lost");
  });
}

TEST(GroupTest, AStepThatHangsFailsTheGroup) {
  const auto groups = MakeGroups(1, /*timeout=*/0.05);
  groups[0]->StartStep();
  EXPECT_THAT([&] { groups[0]->Rest(); },
              ThrowsMessage<Error>(AllOf(HasSubstr("a step"), HasSubstr("--rank-timeout"))));
}

TEST(GroupTest, ARankThatLeavesStopsTheOthersWithoutFailingThem) {
  auto groups = MakeGroups(3);
  CommandRelay relay(*groups[1]);
  auto unanswered = relay.Broadcast("too late");
  groups[2].reset();
  EXPECT_THAT([&] { unanswered.get(); }, ThrowsMessage<Error>(HasSubstr("shutting down")));
  for (const int rank : {0, 1}) EXPECT_TRUE(groups[rank]->stopping() && !groups[rank]->failure());
}

class PaceTest : public testing::TestWithParam<bool> {};

// Rank 1 always has rows and the others never. Each rank gives a command from another thread.
TEST_P(PaceTest, CommandsFromAnyRankReachAllInOneOrder) {
  const bool lockstep = GetParam();
  const auto groups = MakeGroups(3);
  std::vector<std::string> orders(3);
  std::vector<std::vector<int>> steps_before(3);
  std::atomic<int> answered = 0;
  OnEachRank(3, [&](int rank) {
    Pace pace(groups[rank], lockstep);
    const std::jthread client([&] {
      const std::string text = std::to_string(rank);
      EXPECT_THAT(pace.commands().Broadcast(text).get(),
                  ElementsAre(text + " by 0", text + " by 1", text + " by 2"));
      ++answered;
      for (const auto& group : groups) group->Wake();
    });
    int steps = 0;
    for (bool last = false; !last; std::this_thread::yield()) {
      const bool leaving = answered == 3;
      const Round round = pace.Next({.rows = rank == 1 && !leaving ? 5 : 0}, leaving);
      steps += round.runs;
      if (lockstep && round.runs) {
        EXPECT_EQ(round.loads.at(1).rows, 5);
      }
      for (const RankCommand& command : round.commands) {
        orders[rank] += command.text;
        steps_before[rank].push_back(steps);
        pace.commands().Answer(command, command.text + " by " + std::to_string(rank));
      }
      last = round.last;
    }
  });
  EXPECT_EQ(orders[0].size(), 3);
  EXPECT_THAT(orders, Each(orders[0]));
  EXPECT_GT(steps_before[1].at(0), 0);
  for (const int idle : {0, 2}) {
    EXPECT_EQ(steps_before[idle], lockstep ? steps_before[1] : std::vector(3, 0));
  }
}

INSTANTIATE_TEST_SUITE_P(, PaceTest, testing::Bool());

}  // namespace
}  // namespace waybill
