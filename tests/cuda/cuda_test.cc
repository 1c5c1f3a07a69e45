// What only the Hopper back end has: its plan of attention, and tiles that follow the batch.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <map>
#include <numeric>
#include <random>

#include "cuda/attention/plan.h"
#include "cuda/cuda_backend.h"
#include "model/decoder.h"

namespace waybill::cuda {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(CardTest, NamesAGpuThatIsNotHopper) {
  EXPECT_EQ(ObstacleOnCard("NVIDIA H200", 9, 0), "");
  EXPECT_THAT(ObstacleOnCard("NVIDIA A100", 8, 0),
              AllOf(HasSubstr("NVIDIA A100"), HasSubstr("Hopper"), HasSubstr("--device cpu")));
  EXPECT_THAT(ObstacleOnCard("NVIDIA B200", 10, 0), HasSubstr("10.0"));
}

constexpr Heads kHeads = {.count = 20, .kv_count = 4, .dim = 128};
constexpr StepLimits kLimits = {.rows = 4096, .ranges = 256, .context = 16384};

struct Planned {
  explicit Planned(const Step& step, int warpgroups = 1) {
    const StepTable table = {
        .rows = rows.data(), .attention_tasks = tasks.data(), .gathered_rows = gathered.data()};
    tasks.resize(AttentionPlanner(kHeads, kLimits, 132)
                     .Write(step.ranges, step.pages, warpgroups, table)
                     .tasks);
  }

  int RowOf(const AttentionTask& task, int query) const {
    const int row = task.first_row + query / kHeads.group();
    return task.gathered ? gathered[row] : row;
  }

  std::vector<RowInfo> rows = std::vector<RowInfo>(kLimits.rows);
  std::vector<AttentionTask> tasks = std::vector<AttentionTask>(MaxAttentionTasks(kHeads, kLimits));
  std::vector<int32_t> gathered = std::vector<int32_t>(kLimits.rows);
};

// Its first `shared` pages are those of the range before it.
void AddRange(Step& step, int first_position, int count, int shared = 0) {
  const int first_page = static_cast<int>(step.pages.size());
  for (int page = 0; page < CeilDiv(first_position + count, kPageTokens); ++page) {
    const PageId id =
        page < shared ? step.pages[step.ranges.back().first_page + page] : first_page + page;
    step.pages.push_back(id);
  }
  step.ranges.push_back({first_position, count, first_page});
}

Step RandomStep(std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  Step step;
  const int longest = 1 << (6 + below(8));
  for (int left = 1 + below(40), last = 0; left > 0; --left) {
    const int position = below(longest);
    const int shared = below(4) == 0 ? 0 : std::min(position, last) / kPageTokens;
    AddRange(step, position, below(10) == 0 ? 1 + below(90) : 1 + below(3), shared);
    last = position;
  }
  return step;
}

TEST(AttentionPlanTest, EveryQueryMeetsItsPagesOnceAndEveryPartialHasOneWriter) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const Step step = RandomStep(random);
    const Planned plan(step, 1 + trial % 2);
    std::vector<Range> own;  // For each row.
    for (const Range& range : step.ranges) {
      for (int i = 0; i < range.count; ++i)
        own.push_back({range.first_position + i, 1, range.first_page});
    }
    std::vector<int> met(own.size());
    std::map<int, int> writes;
    for (const AttentionTask& task : plan.tasks) {
      ASSERT_LE(task.end_query - task.first_query, (1 + trial % 2) * kQueriesPerWarpgroup);
      ASSERT_EQ(task.first_page % kSegmentPages, 0);
      for (int query = task.first_query; query < task.end_query; ++query) {
        const int row = plan.RowOf(task, query);
        const RowInfo& info = plan.rows[row];
        ASSERT_EQ(task.split, info.first_partial >= 0);
        for (int page = task.first_page; page < task.end_page; ++page) {
          if (page * kPageTokens > own[row].first_position) break;
          ASSERT_EQ(step.pages[task.page_table + page], step.pages[own[row].first_page + page]);
          ++met[row];
          if (!task.split || page % kSegmentPages != 0) continue;
          const int later = page / kSegmentPages - info.first_segment;
          ASSERT_EQ(later <= 0, task.first_page == 0);
          if (page == 0 || later > 0) ++writes[info.first_partial + std::max(later, 0)];
        }
      }
    }
    for (size_t row = 0; row < own.size(); ++row) {
      ASSERT_EQ(met[row], kHeads.group() * (own[row].first_position / kPageTokens + 1));
    }
    for (const auto& [partial, count] : writes) {
      ASSERT_LT(partial, MaxPartials(kHeads, kLimits));
      ASSERT_EQ(count, kHeads.group());
    }
  }
}

TEST(AttentionPlanTest, AGroupReadsItsPromptOnce) {
  Step step;
  for (int i = 0; i < 256; ++i) AddRange(step, 4095, 1, i % 8 == 0 ? 0 : 48);
  int pages = 0;
  for (const AttentionTask& task : Planned(step).tasks) pages += task.end_page - task.first_page;
  EXPECT_EQ(pages, 32 * 48 + 256 * 16);
}

// ERNIE-21B's widths cut to three layers, where every kind of tile is chosen at some batch size.
class WideModelTest : public testing::TestWithParam<const char*> {
 protected:
  static constexpr int kRows = 4096;
  static constexpr int kForks = 8;

  void SetUp() override {
    if (const std::string obstacle = Probe().obstacle; !obstacle.empty()) GTEST_SKIP() << obstacle;
    ModelConfig config =
        ReadModelConfig("bench/shapes/ernie-4.5-21b-a3b", ParseQuantization(GetParam()));
    config.is_moe.resize(config.shape.layers = 3);
    config.shape.moe_layers = 2;
    device_ = MakeDevice();
    decoder_ = std::make_unique<Decoder>(*device_, config);
    decoder_->Randomize();
    cache_ = device_->Allocate(ArenaTag::kCache, 256 * device_->PageBytes(config.shape));
    executor_ = device_->MakeExecutor(
        config.shape, {.rows = kRows, .ranges = kForks, .context = 2 * kRows, .draws = kForks});
    executor_->Bind(*cache_, [this](Operations& operations) { decoder_->Forward(operations); });
  }

  static TokenId TokenAt(int position) {
    return static_cast<TokenId>(RandomWord(7, position) % 100000);
  }

  // Runs the prompt in chunks, and returns all its routes and then the bits of its last logits.
  std::vector<uint32_t> Prefill(std::vector<int> chunks) {
    std::vector<uint32_t> bits;
    for (int position = 0, turn = 0; position < kRows; ++turn) {
      const int count = std::min(chunks[turn % chunks.size()], kRows - position);
      Step step = {.draws = {{.row = count - 1}}};
      AddRange(step, position, count);
      while (std::ssize(step.tokens) < count) step.tokens.push_back(TokenAt(position++));
      const StepResult result = executor_->Run(step);
      bits.insert(bits.end(), result.routes.begin(), result.routes.end());
    }
    for (const float logit : executor_->ReadLogits())
      bits.push_back(std::bit_cast<uint32_t>(logit));
    return bits;
  }

  // The logits of forks of the prompt, each with a token of its own.
  std::vector<float> Decode(int first_fork, int forks) {
    Step step;
    for (int fork = first_fork; fork < first_fork + forks; ++fork) {
      AddRange(step, kRows, 1, step.ranges.empty() ? 0 : kRows / kPageTokens);
      step.pages.back() = 200 + fork;
      step.tokens.push_back(fork);
      step.draws.push_back({.row = fork - first_fork});
    }
    executor_->Run(step);
    return executor_->ReadLogits();
  }

 private:
  std::unique_ptr<Device> device_;
  std::unique_ptr<Decoder> decoder_;
  std::unique_ptr<Arena> cache_;
  std::unique_ptr<Executor> executor_;
};

TEST_P(WideModelTest, NoTileAndNoSharedPromptChangesABit) {
  const std::vector<uint32_t> whole = Prefill({kRows});
  EXPECT_TRUE(Prefill({1, 2, 7, 16, 30, 64, 100, 256, 500}) == whole);
  EXPECT_TRUE(Prefill({2400, 1500, 1}) == whole);
  std::vector<float> apart;
  for (int fork = 0; fork < kForks; ++fork) {
    const std::vector<float> logits = Decode(fork, 1);
    apart.insert(apart.end(), logits.begin(), logits.end());
  }
  EXPECT_TRUE(Decode(0, kForks) == apart);
  EXPECT_NE(apart[0], apart[apart.size() / kForks]);
}

// Short tiles refill a stage soonest, and share their SM with other kernels.
TEST_P(WideModelTest, NoRaceChangesABitInManySmallSteps) {
  const std::vector<uint32_t> whole = Prefill({kRows});
  for (const int chunk : {7, 30, 64}) EXPECT_TRUE(Prefill({chunk}) == whole) << chunk;
}

INSTANTIATE_TEST_SUITE_P(cuda, WideModelTest,
                         testing::Values("bf16", "w4afp8", "block_wise_fp8", "wfp8afp8", "w4a8",
                                         "w8a8", "wint8", "wint4"),
                         [](const auto& each) { return std::string(each.param); });

}  // namespace
}  // namespace waybill::cuda
