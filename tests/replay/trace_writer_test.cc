#include "replay/trace_writer.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <latch>

#include "base/errors.h"
#include "rollouts.h"
#include "support/temporary_directory.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Optional;

// The local store, with a step before each put that can stall it or make it fail.
class HookedStore : public Store {
 public:
  HookedStore(const ReplayConfig& config, std::function<void()> before_put)
      : store_(OpenStore(config, SmallShape())), before_put_(std::move(before_put)) {}

  size_t max_batch() const override { return 8; }
  void Put(std::span<const Rollout> rollouts) override {
    before_put_();
    store_->Put(rollouts);
  }
  void Erase(std::span<const std::string> keys) override { store_->Erase(keys); }

 private:
  std::unique_ptr<Store> store_;
  std::function<void()> before_put_;
};

std::optional<std::string> Write(TraceWriter& writer, Rollout rollout) {
  const auto result = std::make_shared<std::promise<std::optional<std::string>>>();
  auto future = result->get_future();
  writer.Submit(std::move(rollout), [result](auto error) { result->set_value(std::move(error)); });
  return future.get();
}

class TraceWriterTest : public testing::Test {
 protected:
  TraceWriter Hooked(std::function<void()> before_put) {
    return {std::make_unique<HookedStore>(config, std::move(before_put)), config, SmallShape()};
  }
  bool Stored(const std::string& key) const { return fs::exists(directory.path() / key); }

  TemporaryDirectory directory;
  ReplayConfig config{
      .local_store_dir = directory.path(), .retry_seconds = 0, .max_queued_bytes = 2000};
};

TEST_F(TraceWriterTest, ReportsOnceEachChoiceIsStored) {
  TraceWriter writer(config, SmallShape());
  Rollout rollout = MakeRollout("a");
  EXPECT_EQ(Write(writer, rollout), std::nullopt);
  EXPECT_TRUE(Stored("a") && !Stored("a@1"));
  rollout.choice = 1;
  EXPECT_EQ(Write(writer, rollout), std::nullopt);
  EXPECT_TRUE(Stored("a@1"));
  EXPECT_EQ(Write(writer, MakeRollout("one_token", {})), std::nullopt);
  EXPECT_EQ(writer.counters().stored, 3);
  EXPECT_EQ(writer.counters().queued_bytes, 0);
}

TEST_F(TraceWriterTest, StoresNoWrongTrace) {
  TraceWriter writer(config, SmallShape());
  EXPECT_THAT(Write(writer, MakeRollout("a", {0, 0, 0, 0})), Optional(HasSubstr("distinct")));
  Rollout short_by_a_row = MakeRollout("a");
  short_by_a_row.tokens.push_back(9);
  EXPECT_THAT(Write(writer, short_by_a_row), Optional(HasSubstr("shape is [1, 2, 2]")));
  EXPECT_THAT(Write(writer, MakeRollout("b/../a")), Optional(HasSubstr("`id`")));
  EXPECT_FALSE(Stored("a"));
  EXPECT_EQ(writer.counters().failed, 3);
  EXPECT_EQ(writer.counters().retries, 0);
}

TEST_F(TraceWriterTest, InDebugModeStoresOnlyRowsThatHoldTheirPositions) {
  RoutingShape shape = SmallShape();
  shape.positions = true;
  TraceWriter writer(config, shape);
  EXPECT_EQ(Write(writer, MakeRollout("a", {0, 0, 0, 0, 1, 1, 1, 1})), std::nullopt);
  EXPECT_THAT(Write(writer, MakeRollout("b", {0, 0, 0, 0, 1, 1, 1, 2})),
              Optional(HasSubstr("token 1 has the row of position 2")));
}

TEST_F(TraceWriterTest, RetriesWhileTheTraceIsYoung) {
  config.retry_seconds = 600;
  std::atomic<int> failures = 3;
  TraceWriter writer = Hooked([&] {
    if (failures-- > 0) throw FileError("the disk is full");
  });
  EXPECT_EQ(Write(writer, MakeRollout("a")), std::nullopt);
  EXPECT_TRUE(Stored("a"));
  EXPECT_EQ(writer.counters().retries, 3);
}

TEST_F(TraceWriterTest, TriesAnOldTraceTwiceAndThenFailsIt) {
  TraceWriter writer = Hooked([] { throw FileError("the disk is full"); });
  EXPECT_THAT(Write(writer, MakeRollout("a")), Optional(HasSubstr("the disk is full")));
  EXPECT_EQ(writer.counters().retries, 1);
  EXPECT_EQ(writer.counters().failed, 1);
}

TEST_F(TraceWriterTest, BatchesWhatWaitsAndFailsAWrongTraceAlone) {
  std::latch stall(1);
  std::latch finished(84);
  TraceWriter writer = Hooked([&] { stall.wait(); });
  for (int i = 0; i < 84; ++i) {
    const ExpertId second = i == 70 ? 0 : 1;
    writer.Submit(MakeRollout(std::to_string(i), {0, second, 2, 3}), [&, i](const auto& error) {
      EXPECT_EQ(error.has_value(), i == 70);
      EXPECT_EQ(Stored(std::to_string(i)), i != 70);
      finished.count_down();
    });
  }
  stall.count_down();
  finished.wait();
  // Each of the four threads may have stalled on a single trace.
  EXPECT_THAT(writer.counters().batches, testing::AllOf(testing::Ge(11), testing::Le(4 + 10)));
}

TEST_F(TraceWriterTest, ErasesTheLastTurnOnlyOnceTheNextIsStored) {
  config.only_last_turn = true;
  std::atomic<bool> broken = false;
  TraceWriter writer = Hooked([&] {
    if (broken) throw FileError("the disk is full");
  });
  for (const char* id : {"x:2:0:1", "x:2:0:10", "x:2:1:1"}) Write(writer, MakeRollout(id));
  broken = true;
  Write(writer, MakeRollout("x:2:2:1"));
  EXPECT_FALSE(Stored("x:2:0:1"));
  EXPECT_TRUE(Stored("x:2:0:10") && Stored("x:2:1:1"));
}

TEST_F(TraceWriterTest, KeepsEveryTurnByDefault) {
  TraceWriter writer(config, SmallShape());
  for (const char* id : {"x:2:0:1", "x:2:1:1"}) Write(writer, MakeRollout(id));
  EXPECT_TRUE(Stored("x:2:0:1"));
}

TEST_F(TraceWriterTest, NeitherBlocksNorDropsWhileTheStoreStallsAndDrainsAtTheEnd) {
  std::latch stall(1);
  std::atomic<int> stored = 0;
  std::vector<bool> fullness;
  {
    TraceWriter writer = Hooked([&] { stall.wait(); });
    writer.ObserveFullness([&](bool full) { fullness.push_back(full); });
    for (int i = 0; i < 40; ++i) {
      writer.Submit(MakeRollout(std::to_string(i)), [&](const auto& error) { stored += !error; });
    }
    EXPECT_EQ(writer.counters().queued, 40);
    EXPECT_THAT(fullness, testing::ElementsAre(true));
    stall.count_down();
  }
  EXPECT_EQ(stored, 40);
  EXPECT_THAT(fullness, testing::ElementsAre(true, false));
}

}  // namespace
}  // namespace waybill
