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

  void Put(const std::string& key, const Rollout& rollout) override {
    before_put_();
    store_->Put(key, rollout);
  }
  void Erase(const std::string& key) override { store_->Erase(key); }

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
    return {std::make_unique<HookedStore>(config, std::move(before_put)),
            config,
            SmallShape(),
            {.max_queued_bytes = 2000, .attempts = 3, .first_backoff = {}}};
  }
  bool Stored(const std::string& key) const { return fs::exists(directory.path() / key); }

  TemporaryDirectory directory;
  ReplayConfig config{.local_store_dir = directory.path()};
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

TEST_F(TraceWriterTest, RetriesAndThenFails) {
  std::atomic<int> failures = 2;
  TraceWriter writer = Hooked([&] {
    if (failures-- > 0) throw FileError("the disk is full");
  });
  EXPECT_EQ(Write(writer, MakeRollout("a")), std::nullopt);
  failures = 3;
  EXPECT_THAT(Write(writer, MakeRollout("b")), Optional(HasSubstr("the disk is full")));
  EXPECT_TRUE(Stored("a") && !Stored("b"));
  EXPECT_EQ(writer.counters().retries, 4);
  EXPECT_EQ(writer.counters().failed, 1);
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
  std::atomic<int> resumed = 0;
  {
    TraceWriter writer = Hooked([&] { stall.wait(); });
    writer.WhenNotFull([&] { ++resumed; });
    EXPECT_EQ(resumed, 1);
    for (int i = 0; i < 40; ++i) {
      writer.Submit(MakeRollout(std::to_string(i)), [&](const auto& error) { stored += !error; });
    }
    writer.WhenNotFull([&] { ++resumed; });
    EXPECT_TRUE(writer.Full());
    EXPECT_EQ(writer.counters().queued, 40);
    EXPECT_EQ(resumed, 1);
    stall.count_down();
  }
  EXPECT_EQ(stored, 40);
  EXPECT_EQ(resumed, 2);
}

}  // namespace
}  // namespace waybill
