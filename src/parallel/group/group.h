// The ranks of one server, as one of them sees the others. A group fails as a whole, because a sum
// without one expert is a wrong answer. Its own thread carries the messages and is the watchdog: it
// fails the group when a connection closes, a rank falls silent, or a step takes too long.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "parallel/group/rendezvous.h"

namespace waybill {

enum class Topic : uint8_t {
  // States, of which each subscriber hears once, however late it comes. The text is the cause.
  kFailed,
  kStopping,
  // The group's own.
  kHeartbeat,
  kFarewell,
  // Messages, which wait for their one subscriber.
  kProposedCommand,
  kCommand,
  kAnswer,
  kAnswers,
  kOrder,
  kReport,
};

struct RankSetting {
  std::string name;
  std::string value;
};

class Group {
 public:
  // Runs on the group's thread, so it must be brief. It may not subscribe or unsubscribe, and fails
  // the group if it throws.
  using Handler = std::function<void(int from, const std::string& text)>;
  // No call is running or will come once this is destroyed. Must not outlive the group.
  using Subscription = std::shared_ptr<void>;

  // A rank alone, whose steps may take any time.
  Group();
  // Blocks and throws as Rendezvous() does.
  Group(const GroupOptions& options, Descriptor listener);
  // Leaves in good order: the others see a group that is stopping.
  ~Group();

  int rank() const { return options_.rank; }
  int ranks() const { return options_.ranks; }

  // These are thread-safe and never wait.

  // Only the first cause counts, on every rank.
  void Fail(const std::string& cause);
  std::optional<std::string> failure() const;
  // Throws Error with the cause, if there is one.
  void Check() const;
  // Asks every rank to finish. The group works as before until they have.
  void Stop();
  bool stopping() const { return stopping_; }

  // Rank 0 sends to any rank, and the others to rank 0. Messages arrive in order, unless the group
  // fails or the rank has left.
  void Send(int to, Topic topic, std::string_view text);
  void SendToAll(Topic topic, std::string_view text);
  [[nodiscard]] Subscription Subscribe(Topic topic, Handler handler);

  // Ends a Rest(): the present one, or else the next.
  void Wake() const { wake_.Ring(); }

  // The rest are for one thread at a time. Those that wait throw Error when the group fails.

  // From StartStep() the next call of either must come within the timeout.
  void StartStep() { step_ = ++steps_; }
  void EndStep() { step_ = 0; }

  // Every rank calls these, in the same order. The result is by rank.
  std::vector<std::string> Gather(const std::string& own);
  // Throws ConfigError, naming the first that differs between ranks.
  void Agree(const std::vector<RankSetting>& settings);
  // Sleeps until any rank is woken. A Gather() must follow.
  void RestTogether();

  // Sleeps until this rank is woken.
  void Rest();

 private:
  struct Message {
    int from = 0;
    Topic topic = Topic::kHeartbeat;
    std::string text;
  };
  struct Subscriber {
    Topic topic = Topic::kFailed;
    Handler handler;
    bool told = false;
  };

  // In watchdog.cc.
  void RunThread();
  bool Listen(Instant until);
  void Take(int from, const std::string& frame);
  void CheckTimes(Duration passed);
  void Dispatch();
  void Call(const Subscriber& subscriber, int from, const std::string& text);

  void Announce(const std::string& cause);
  void TellNeighbours(Topic topic, std::string_view text);

  // In gather.cc.
  void Transmit(int to, std::string_view frame);
  std::string Await(int from);
  void Wait(std::vector<pollfd> watched, Instant deadline = Instant::max()) const;

  const GroupOptions options_;
  const Bell wake_, failed_, news_;
  std::atomic<bool> has_failed_ = false, stopping_ = false;
  std::atomic<uint64_t> step_ = 0;  // 0 while none is timed.
  uint64_t steps_ = 0;

  mutable std::mutex mutex_;  // Guards this group, but for the gathers.
  Contacts contacts_;
  std::deque<Message> inbox_;
  std::optional<std::string> failure_;
  std::optional<Instant> leave_by_;

  std::mutex subscribers_mutex_;  // Held while a handler runs.
  std::list<Subscriber> subscribers_;

  // The thread's own.
  std::vector<Duration> silences_;  // By rank.
  uint64_t timed_step_ = 0;
  Duration step_time_{};

  std::thread thread_;
};

}  // namespace waybill
