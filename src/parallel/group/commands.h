#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "parallel/group/group.h"

namespace waybill {

// Something that every rank must do. What its text means is up to the engine.
struct RankCommand {
  int32_t origin = 0;   // The rank that gave it.
  uint64_t serial = 0;  // Among that rank's.
  std::string text;
};

// Carries commands from any rank to all, in one order that rank 0 sets, and their answers back.
// Thread-safe.
class CommandRelay {
 public:
  explicit CommandRelay(Group& group);

  // The answers, by rank. The future throws Error if the group fails or stops first.
  std::future<std::vector<std::string>> Broadcast(std::string text);
  // Once for each command that was taken, at any later time.
  void Answer(const RankCommand& command, std::string answer);

  // Each arrival wakes the group's rest.
  size_t waiting() const;
  std::vector<RankCommand> Take(size_t count);

 private:
  struct Tally {
    std::vector<std::string> answers;
    int count = 0;
  };

  void Queue(const std::string& text);
  void Count(int from, const std::string& text);
  void Resolve(const std::string& text);
  void Abandon(const std::string& cause);

  Group& group_;
  mutable std::mutex mutex_;
  std::deque<RankCommand> waiting_;
  uint64_t last_serial_ = 0;
  std::map<uint64_t, std::promise<std::vector<std::string>>> promises_;
  std::optional<std::string> abandoned_;
  std::map<std::pair<int, uint64_t>, Tally> tallies_;  // On rank 0, by origin and serial.
  std::vector<Group::Subscription> subscriptions_;
};

}  // namespace waybill
