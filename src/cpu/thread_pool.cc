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

ThreadPool::ThreadPool(int threads) : shares_(threads) {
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
  round_ = -1;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(const Loop& loop) {
  if (loop.tasks <= 1 || workers_.empty()) {
    loop.run(loop.context, 0, loop.tasks, 0);
    return;
  }
  loop_ = loop;
  unfinished_ = loop.tasks;
  const auto start = [&](int thread) {
    return static_cast<int>(CeilDiv(Product(loop.tasks, thread), shares_.size()));
  };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].unclaimed.store({start(thread), start(thread + 1)}, std::memory_order_release);
  }
  round_ = (round_ + 1) % (1 << 30);
  round_.notify_all();
  Help(0);
  WaitUntil(unfinished_, [](int left) { return left == 0; });
}

// Claims shrink as a share drains, so that the threads end together. A worker that is late for one
// loop may find the next one's tasks, which are as good.
void ThreadPool::Drain(int owner, int thread) {
  std::atomic<Tasks>& unclaimed = shares_[owner].unclaimed;
  int done = 0;
  for (Tasks left = unclaimed.load(); left.first < left.end;) {
    const bool own = owner == thread;
    const int count = CeilDiv(left.end - left.first, own ? 4 : 2);
    const int cut = own ? left.first + count : left.end - count;
    const Tasks front = {left.first, cut};
    const Tasks back = {cut, left.end};
    if (!unclaimed.compare_exchange_weak(left, own ? back : front)) continue;
    const Tasks& claimed = own ? front : back;
    loop_.run(loop_.context, claimed.first, claimed.end, thread);
    done += count;
    left = unclaimed.load();
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

void ThreadPool::Help(int thread) {
  for (int i = 0; i < threads(); ++i) Drain((thread + i) % threads(), thread);
}

void ThreadPool::Serve(int thread) {
  for (int seen = 0;; Help(thread)) {
    seen = WaitUntil(round_, [seen](int round) { return round != seen; });
    if (seen < 0) return;
  }
}

}  // namespace waybill::cpu
