#include "server/worker_pool.h"

#include <utility>

namespace waybill {

void WorkerPool::Start(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      while (const std::function<void()> task = Take()) task();
    });
  }
}

void WorkerPool::Join() {
  {
    const std::lock_guard lock(mutex_);
    joining_ = true;
  }
  posted_.notify_all();
  threads_.clear();
}

void WorkerPool::Post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  const bool was_empty = tasks_.empty();
  tasks_.push_back(std::move(task));
  lock.unlock();
  if (was_empty) posted_.notify_one();
}

size_t WorkerPool::backlog() const {
  const std::lock_guard lock(mutex_);
  return tasks_.size();
}

std::function<void()> WorkerPool::Take() {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [this] { return joining_ || !tasks_.empty(); });
  if (tasks_.empty()) return nullptr;
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  const bool more = !tasks_.empty();
  lock.unlock();
  if (more) posted_.notify_one();
  return task;
}

}  // namespace waybill
