#include "cpu/thread_pool.h"

#include <fmt/format.h>
#include <hwy/cache_control.h>

#include <system_error>

#include "base/arithmetic.h"
#include "base/errors.h"

namespace waybill::cpu {
namespace {

// Some tens of microseconds: enough to bridge the gap between two loops of a step, and little to
// lose when another process wants the core.
constexpr int kSpins = 2000;

template <class Predicate>
int WaitUntil(const std::atomic<int>& word, Predicate ready) {
  for (int spins = 0;; ++spins) {
    const int value = word.load();
    if (ready(value)) return value;
    if (spins < kSpins) {
      hwy::Pause();
    } else {
      word.wait(value);
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  workers_.reserve(threads - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::Serve, this, thread);
    }
  } catch (const std::system_error& error) {
    Stop();
    throw ConfigError(
        fmt::format("cannot start {} threads ({}); lower --threads", threads, error.what()));
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  unclaimed_ = -1;
  unclaimed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(const Loop& loop) {
  if (loop.tasks <= 1 || workers_.empty()) {
    loop.run(loop.context, 0, loop.tasks, 0);
    return;
  }
  loop_ = loop;
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  unclaimed_.notify_all();
  RunUnclaimedTasks(0);
  WaitUntil(unfinished_, [](int left) { return left == 0; });
}

// Claims shrink as the loop drains: long runs stream memory well, and short ones end together.
void ThreadPool::RunUnclaimedTasks(int thread) {
  for (int left = unclaimed_.load(); left > 0;) {
    const int count = CeilDiv(left, 2 * threads());
    if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
    const int first = loop_.tasks - left;
    loop_.run(loop_.context, first, first + count, thread);
    if (unfinished_.fetch_sub(count) == count) unfinished_.notify_one();
    left = unclaimed_.load();
  }
}

void ThreadPool::Serve(int thread) {
  while (WaitUntil(unclaimed_, [](int left) { return left != 0; }) > 0) RunUnclaimedTasks(thread);
}

}  // namespace waybill::cpu
