#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace waybill {

// Runs tasks, first come first served. Post() is thread-safe and cheap enough for the step thread:
// a burst wakes one worker, and the workers wake each other.
class WorkerPool {
 public:
  ~WorkerPool() { Join(); }

  // Until this call, tasks wait. Post() adds threads, up to `most`, if it finds none idle.
  void Start(size_t threads, size_t most = 0);
  // Returns once no task is left. Tasks posted after that never run.
  void Join();

  // `task` must not throw.
  void Post(std::function<void()> task);
  size_t backlog() const;

 private:
  void AddThread();
  // Empty when it is time to end.
  std::function<void()> Take();

  mutable std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_ = 0;
  size_t most_threads_ = 0;
  bool joining_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace waybill
