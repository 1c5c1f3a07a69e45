// The group's thread.
#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <iterator>

#include "parallel/group/group.h"

namespace waybill {
namespace {

constexpr int kHeartbeatsPerTimeout = 16;
constexpr std::chrono::duration<double> kLongestBeat(1);

}  // namespace

void Group::RunThread() {
  const auto beat = std::chrono::duration_cast<Duration>(
      std::min(options_.timeout / kHeartbeatsPerTimeout, kLongestBeat));
  for (Instant next_beat = Instant::clock::now() + beat; Listen(next_beat); Dispatch()) {
    const Instant now = Instant::clock::now();
    if (now < next_beat) continue;
    // Time for which this process was itself suspended counts against nobody.
    CheckTimes(beat + std::min(now - next_beat, beat));
    next_beat = now + beat;
    const std::lock_guard lock(mutex_);
    TellNeighbours(Topic::kHeartbeat, "");
  }
}

// Waits, and takes in what has come. False once this rank has left.
bool Group::Listen(Instant until) {
  std::vector<pollfd> watched;
  std::unique_lock lock(mutex_);
  if (leave_by_) {
    if (std::ranges::none_of(contacts_.messages, &Channel::open)) return false;
    if (Instant::clock::now() >= *leave_by_) return false;
    until = std::min(until, *leave_by_);
  }
  watched.reserve(contacts_.messages.size() + 1);
  for (const Channel& channel : contacts_.messages) watched.push_back(channel.interest());
  watched.push_back({.fd = news_.number(), .events = POLLIN});
  lock.unlock();
  Poll(watched, until);
  news_.Silence();

  for (int from = 0; from < std::ssize(contacts_.messages); ++from) {
    Channel& channel = contacts_.messages[from];
    if (watched[from].fd < 0 || (watched[from].revents == 0 && channel.buffered() == 0)) continue;
    std::vector<std::string> frames;
    lock.lock();
    channel.Flush();
    if (channel.Receive()) silences_[from] = {};
    while (auto frame = channel.TakeFrame()) frames.push_back(std::move(*frame));
    const bool lost = !channel.open() && !leave_by_;  // A farewell is answered by hanging up.
    lock.unlock();
    for (const std::string& frame : frames) Take(from, frame);
    if (lost) Announce(fmt::format("rank {} has gone: its connection closed", from));
  }
  return true;
}

void Group::Take(int from, const std::string& frame) {
  const auto topic = static_cast<Topic>(frame[0]);
  if (frame.empty() || topic > Topic::kReport) {
    return Announce(fmt::format("rank {} sent a malformed message", from));
  }
  if (topic == Topic::kFailed) return Announce(frame.substr(1));
  if (topic == Topic::kStopping) return Stop();
  if (topic == Topic::kHeartbeat) return;
  const std::lock_guard lock(mutex_);
  if (topic == Topic::kFarewell) return contacts_.messages[from].Close();
  inbox_.push_back({from, topic, frame.substr(1)});
}

void Group::CheckTimes(Duration passed) {
  const double timeout = options_.timeout.count();
  for (int from = 0; from < std::ssize(silences_); ++from) {
    silences_[from] += passed;
    // Half, so that the silent rank is named before a step that waits for it runs out of time.
    if (!contacts_.messages[from].open() || silences_[from] <= options_.timeout / 2) continue;
    Announce(fmt::format(
        "rank {} has been silent for {} s, half of --rank-timeout; it or its link is down", from,
        timeout / 2));
  }
  const uint64_t step = step_;
  step_time_ = std::exchange(timed_step_, step) == step ? step_time_ + passed : Duration();
  if (step != 0 && step_time_ > options_.timeout) {
    Fail(fmt::format("a step has taken over {} s; if it needs that long, raise --rank-timeout",
                     timeout));
  }
}

void Group::Dispatch() {
  const std::lock_guard subscribed(subscribers_mutex_);
  std::unique_lock lock(mutex_);
  std::deque<Message> messages = std::exchange(inbox_, {});
  lock.unlock();
  std::vector<Message> unclaimed;
  for (Message& message : messages) {
    if (has_failed_) break;
    const auto subscriber = std::ranges::find(subscribers_, message.topic, &Subscriber::topic);
    if (subscriber == subscribers_.end()) {
      unclaimed.push_back(std::move(message));
    } else {
      Call(*subscriber, message.from, message.text);
    }
  }
  lock.lock();
  std::move(unclaimed.rbegin(), unclaimed.rend(), std::front_inserter(inbox_));
  lock.unlock();

  for (Subscriber& subscriber : subscribers_) {
    const bool holds = (subscriber.topic == Topic::kFailed && has_failed_) ||
                       (subscriber.topic == Topic::kStopping && stopping_);
    if (!holds || std::exchange(subscriber.told, true)) continue;
    Call(subscriber, rank(), failure().value_or("the ranks are shutting down"));
  }
}

void Group::Call(const Subscriber& subscriber, int from, const std::string& text) {
  try {
    subscriber.handler(from, text);
  } catch (const std::exception& error) {
    Fail(error.what());
  }
}

}  // namespace waybill
