#include "server/worker_pool.h"

#include <algorithm>
#include <utility>

namespace waybill {

void WorkerPool::Start(size_t threads, size_t most) {
  const std::lock_guard lock(mutex_);
  most_threads_ = most;
  while (threads_.size() < std::max(threads, std::min(tasks_.size(), most))) AddThread();
}

// Requires the lock.
void WorkerPool::AddThread() {
  threads_.emplace_back([this] {
    while (const std::function<void()> task = Take()) task();
  });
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
  if (!joining_ && idle_ < tasks_.size() && threads_.size() < most_threads_) AddThread();
  lock.unlock();
  if (was_empty) posted_.notify_one();
}

size_t WorkerPool::backlog() const {
  const std::lock_guard lock(mutex_);
  return tasks_.size();
}

std::function<void()> WorkerPool::Take() {
  std::unique_lock lock(mutex_);
  ++idle_;
  posted_.wait(lock, [this] { return joining_ || !tasks_.empty(); });
  --idle_;
  if (tasks_.empty()) return nullptr;
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  const bool more = !tasks_.empty();
  lock.unlock();
  if (more) posted_.notify_one();
  return task;
}

}  // namespace waybill
