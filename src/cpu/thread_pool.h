#pragma once

#include <atomic>
#include <thread>
#include <vector>

namespace waybill::cpu {

// Runs parallel loops on the calling thread and `threads - 1` others. Each starts on its own share
// of consecutive tasks, so that it reads memory as one stream, and then takes from the ends of the
// others' shares. A loop ends when its tasks do, not when every thread has looked in, so a thread
// without a core holds nothing up.
class ThreadPool {
 public:
  // Throws ConfigError if the system refuses a thread.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) once for each task below `tasks`, and returns when all have. Calls
  // that overlap have different values of `thread`, all below threads(). `body` must not throw or
  // use the pool. One caller at a time.
  template <class Body>
  void For(int tasks, const Body& body) {
    Run({tasks, &body, [](const void* context, int first, int end, int thread) {
           for (int task = first; task < end; ++task) {
             (*static_cast<const Body*>(context))(task, thread);
           }
         }});
  }

 private:
  struct Loop {
    int tasks = 0;
    const void* context = nullptr;
    void (*run)(const void* context, int first, int end, int thread) = nullptr;
  };

  struct alignas(8) Tasks {
    int first;
    int end;
  };

  struct alignas(64) Share {
    std::atomic<Tasks> unclaimed;
  };

  void Run(const Loop& loop);
  // Runs tasks of `owner`'s share on `thread`, until there are none to claim.
  void Drain(int owner, int thread);
  void Help(int thread);
  void Serve(int thread);
  void Stop();

  Loop loop_;                               // Read only while holding unfinished tasks.
  std::vector<Share> shares_;               // One for each thread.
  alignas(64) std::atomic<int> round_ = 0;  // Changes with each loop. Negative stops the workers.
  alignas(64) std::atomic<int> unfinished_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace waybill::cpu
