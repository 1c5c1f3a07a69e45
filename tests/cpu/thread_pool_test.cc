#include "cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <latch>

namespace waybill::cpu {
namespace {

using testing::Each;

TEST(ThreadPoolTest, RunsEachTaskOnceAndNeverSharesAThreadNumber) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> occupants(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> runs(loop % 67);
      pool.For(static_cast<int>(runs.size()), [&](int task, int thread) {
        runs[task] += ++occupants.at(thread);
        --occupants[thread];
      });
      ASSERT_THAT(runs, Each(1)) << threads << " threads, loop " << loop;
    }
  }
}

TEST(ThreadPoolTest, WakesEveryWorkerThatSleeps) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  for (int loop = 0; loop < 5; ++loop) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::latch together(kThreads);
    std::vector<int> threads(kThreads);
    pool.For(kThreads, [&](int task, int thread) {
      threads[task] = thread;
      together.arrive_and_wait();
    });
    EXPECT_THAT(threads, testing::UnorderedElementsAre(0, 1, 2, 3));
  }
}

}  // namespace
}  // namespace waybill::cpu
