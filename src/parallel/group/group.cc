#include "parallel/group/group.h"

#include <fmt/format.h>

#include <limits>

#include "base/errors.h"

namespace waybill {
namespace {

// For the others to read the last messages and hang up.
constexpr std::chrono::milliseconds kTimeToLeave(500);

std::string Frame(Topic topic, std::string_view text) {
  return std::string(1, static_cast<char>(topic)).append(text);
}

}  // namespace

Group::Group()
    : options_{.timeout = std::chrono::duration<double>(std::numeric_limits<double>::infinity())},
      thread_([this] { RunThread(); }) {}

Group::Group(const GroupOptions& options, Descriptor listener)
    : options_(options),
      contacts_(Rendezvous(options, std::move(listener))),
      silences_(options.ranks),
      thread_([this] { RunThread(); }) {}

Group::~Group() {
  Stop();
  {
    const std::lock_guard lock(mutex_);
    TellNeighbours(Topic::kFarewell, "");
    leave_by_ = Instant::clock::now() + kTimeToLeave;
  }
  news_.Ring();
  thread_.join();
}

void Group::Fail(const std::string& cause) {
  Announce(ranks() == 1 ? cause : fmt::format("rank {}: {}", rank(), cause));
}

void Group::Announce(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = cause;
  has_failed_ = true;
  TellNeighbours(Topic::kFailed, cause);
  failed_.Ring();
  news_.Ring();
}

std::optional<std::string> Group::failure() const {
  if (!has_failed_) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Group::Check() const {
  if (const std::optional<std::string> cause = failure()) throw Error(*cause);
}

void Group::Stop() {
  const std::lock_guard lock(mutex_);
  if (stopping_.exchange(true)) return;
  TellNeighbours(Topic::kStopping, "");
  news_.Ring();
}

// Requires the lock.
void Group::TellNeighbours(Topic topic, std::string_view text) {
  for (Channel& channel : contacts_.messages) channel.Send(Frame(topic, text));
}

void Group::Send(int to, Topic topic, std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  if (to == rank()) {
    inbox_.push_back({to, topic, std::string(text)});
  } else {
    contacts_.messages[to].Send(Frame(topic, text));
  }
  if (to == rank() || !contacts_.messages[to].flushed()) news_.Ring();
}

void Group::SendToAll(Topic topic, std::string_view text) {
  for (int to = 0; to < ranks(); ++to) Send(to, topic, text);
}

Group::Subscription Group::Subscribe(Topic topic, Handler handler) {
  const std::lock_guard lock(subscribers_mutex_);
  // The latest hear first: they stand nearest to the clients, and a device may be slow to let go.
  subscribers_.push_front({topic, std::move(handler)});
  news_.Ring();
  return {this, [this, place = subscribers_.begin()](void*) {
            const std::lock_guard unsubscribing(subscribers_mutex_);
            subscribers_.erase(place);
          }};
}

}  // namespace waybill
