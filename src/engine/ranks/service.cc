#include "engine/ranks/service.h"

#include <exception>
#include <utility>

#include "engine/ranks/messages.h"
#include "engine/ranks/ranks.h"

namespace waybill {
namespace {

// The oldest that the front's statistics get.
constexpr std::chrono::milliseconds kReportInterval(500);

}  // namespace

void RankService::Outbox::Put(Update update) {
  const std::lock_guard lock(mutex);
  if (updates.empty()) wake.notify_all();
  updates.push_back(std::move(update));
}

RankService::RankService(Engine& engine, Group& group)
    : engine_(engine),
      group_(group),
      thread_([this] { RunThread(); }),
      orders_(group.Subscribe(
          Topic::kOrder,
          [this](int, const std::string& text) { Obey(wire::Decode<Order>(text)); })),
      failure_(group.Subscribe(Topic::kFailed, [this](int, const std::string&) { Close(); })) {}

RankService::~RankService() {
  Close();
  if (thread_.joinable()) thread_.join();
}

void RankService::WaitUntilDismissed() { thread_.join(); }

void RankService::Obey(Order order) {
  if (order.kind == Order::Kind::kDismiss) return Close();
  if (order.kind == Order::Kind::kHold) return engine_.HoldAdmission(true);
  if (order.kind == Order::Kind::kAdmit) return engine_.HoldAdmission(false);
  const std::lock_guard lock(requests_mutex_);
  if (order.kind == Order::Kind::kSubmit) return Submit(order.id, std::move(order.request).value());
  const auto open = requests_.find(order.id);
  if (open != requests_.end()) engine_.Abort(open->second.local_id);
}

void RankService::Submit(RequestId id, Request request) {
  OpenRequest& open = requests_[id] = {.open_choices = request.n};
  try {
    open.local_id = engine_.Submit(std::move(request), [id, outbox = outbox_](Update update) {
      update.request = id;
      outbox->Put(std::move(update));
    });
  } catch (const Error& error) {
    const Finish finish{.reason = FinishReason::kError, .error = error.what()};
    for (int choice = 0; choice < open.open_choices; ++choice) {
      outbox_->Put({.request = id, .choice = choice, .finish = finish});
    }
  }
}

void RankService::Close() {
  const std::lock_guard lock(outbox_->mutex);
  outbox_->closed = true;
  outbox_->wake.notify_all();
}

void RankService::RunThread() try {
  int64_t counted_steps = 0;
  for (Instant due = Instant::clock::now() + kReportInterval;;) {
    std::unique_lock lock(outbox_->mutex);
    outbox_->wake.wait_until(lock, due,
                             [this] { return outbox_->closed || !outbox_->updates.empty(); });
    if (outbox_->closed) return;
    RankReport report{.updates = std::exchange(outbox_->updates, {})};
    lock.unlock();
    Forget(report.updates);
    report.stats = engine_.Stats();
    if (const Instant now = Instant::clock::now(); now >= due) {
      due = now + kReportInterval;
      if (std::exchange(counted_steps, report.stats.steps) != report.stats.steps) {
        report.expert_tokens = engine_.ExpertTokens();
      }
    }
    group_.Send(0, Topic::kReport, wire::Encode(report));
  }
} catch (const std::exception& error) {
  group_.Fail(error.what());
}

void RankService::Forget(const std::vector<Update>& updates) {
  const std::lock_guard lock(requests_mutex_);
  for (const Update& update : updates) {
    if (update.finish && --requests_.at(update.request).open_choices == 0) {
      requests_.erase(update.request);
    }
  }
}

void ServeFront(Engine& own, Group& group) { RankService(own, group).WaitUntilDismissed(); }

}  // namespace waybill
