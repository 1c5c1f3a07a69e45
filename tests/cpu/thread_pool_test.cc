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

TEST(ThreadPoolTest, OthersTakeOverTheShareOfAThreadThatIsHeldUp) {
  constexpr int kTasks = 64;
  ThreadPool pool(2);
  std::latch most(kTasks * 3 / 4);  // More than the other thread's own half.
  std::atomic<int> done = 0;
  pool.For(kTasks, [&](int task, int /*thread*/) {
    if (task == 0) most.wait();
    if (++done <= kTasks * 3 / 4) most.count_down();
  });
  EXPECT_EQ(done, kTasks);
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
