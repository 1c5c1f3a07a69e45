// What ranks do together. The calling thread uses the sockets itself, so that a gather costs one
// trip to rank 0 and back, and no hand-over between threads.
#include <fmt/format.h>

#include <algorithm>

#include "base/errors.h"
#include "base/wire.h"
#include "parallel/group/group.h"

namespace waybill {
namespace {

// Ranks end a step at almost the same time, and waking a sleeping core takes about this long.
constexpr std::chrono::microseconds kSpin(50);
// A rank that hangs up has usually said why, on its other connection.
constexpr std::chrono::milliseconds kTimeToHearWhy(500);
// Rank 0 ends a rest with this. No gathered list is empty.
constexpr std::string_view kReveille;

}  // namespace

std::vector<std::string> Group::Gather(const std::string& own) {
  if (rank() != 0) {
    Transmit(0, own);
    std::string frame = Await(0);
    while (frame == kReveille) frame = Await(0);
    auto all = wire::Decode<std::vector<std::string>>(frame);
    wire::Expect(std::ssize(all) == ranks());
    return all;
  }
  std::vector<std::string> all = {own};
  for (int from = 1; from < ranks(); ++from) all.push_back(Await(from));
  const std::string frame = wire::Encode(all);
  for (int to = 1; to < ranks(); ++to) Transmit(to, frame);
  return all;
}

void Group::Agree(const std::vector<RankSetting>& settings) {
  const std::vector<std::string> all = Gather(wire::Encode(settings));
  const auto first = wire::Decode<std::vector<RankSetting>>(all[0]);
  for (int other = 1; other < ranks(); ++other) {
    const auto theirs = wire::Decode<std::vector<RankSetting>>(all[other]);
    for (const auto& [name, value] : first) {
      const auto found = std::ranges::find(theirs, name, &RankSetting::name);
      const std::string their_value = found == theirs.end() ? "unknown" : found->value;
      if (their_value != value) throw ConfigError(Mismatch(name, other, their_value, value));
    }
  }
}

// A rank that is woken goes on to its gather. That wakes rank 0, which wakes the others.
void Group::RestTogether() {
  std::vector<pollfd> watched = {{.fd = wake_.number(), .events = POLLIN}};
  for (const Channel& channel : contacts_.gathers) {
    if (channel.buffered() > 0) Wake();
    watched.push_back(channel.interest());
  }
  Wait(std::move(watched));
  wake_.Silence();
  for (int to = 1; rank() == 0 && to < ranks(); ++to) Transmit(to, kReveille);
}

void Group::Rest() {
  Wait({{.fd = wake_.number(), .events = POLLIN}});
  wake_.Silence();
}

void Group::Transmit(int to, std::string_view frame) {
  Channel& channel = contacts_.gathers[to];
  for (channel.Send(frame); !channel.flushed(); channel.Flush()) Wait({channel.interest()});
}

std::string Group::Await(int from) {
  Channel& channel = contacts_.gathers[from];
  const Instant spin_until = Instant::clock::now() + kSpin;
  for (;;) {
    if (std::optional<std::string> frame = channel.TakeFrame()) return std::move(*frame);
    if (channel.Receive()) continue;
    if (!channel.open()) {
      Wait({}, Instant::clock::now() + kTimeToHearWhy);
      Announce(fmt::format("rank {} has left while the others need it", from));
      Check();
    }
    if (Instant::clock::now() >= spin_until) Wait({channel.interest()});
  }
}

void Group::Wait(std::vector<pollfd> watched, Instant deadline) const {
  watched.push_back({.fd = failed_.number(), .events = POLLIN});
  Poll(watched, deadline);
  Check();
}

}  // namespace waybill
