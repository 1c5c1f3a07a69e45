#include "parallel/group/commands.h"

#include <iterator>

#include "base/errors.h"
#include "base/wire.h"

namespace waybill {
namespace {

struct Answers {
  uint64_t serial = 0;
  std::vector<std::string> by_rank;
};

}  // namespace

CommandRelay::CommandRelay(Group& group) : group_(group) {
  const auto on = [this](Topic topic, Group::Handler handler) {
    subscriptions_.push_back(group_.Subscribe(topic, std::move(handler)));
  };
  using Text = const std::string&;
  on(Topic::kProposedCommand, [this](int, Text text) { group_.SendToAll(Topic::kCommand, text); });
  on(Topic::kCommand, [this](int, Text text) { Queue(text); });
  on(Topic::kAnswer, [this](int from, Text text) { Count(from, text); });
  on(Topic::kAnswers, [this](int, Text text) { Resolve(text); });
  on(Topic::kFailed, [this](int, Text cause) { Abandon(cause); });
  on(Topic::kStopping, [this](int, Text cause) { Abandon(cause); });
}

std::future<std::vector<std::string>> CommandRelay::Broadcast(std::string text) {
  std::promise<std::vector<std::string>> promise;
  std::future<std::vector<std::string>> answers = promise.get_future();
  const std::lock_guard lock(mutex_);
  if (abandoned_) {
    promise.set_exception(std::make_exception_ptr(Error(*abandoned_)));
    return answers;
  }
  promises_[++last_serial_] = std::move(promise);
  group_.Send(0, Topic::kProposedCommand,
              wire::Encode(RankCommand{group_.rank(), last_serial_, std::move(text)}));
  return answers;
}

void CommandRelay::Answer(const RankCommand& command, std::string answer) {
  group_.Send(0, Topic::kAnswer,
              wire::Encode(RankCommand{command.origin, command.serial, std::move(answer)}));
}

size_t CommandRelay::waiting() const {
  const std::lock_guard lock(mutex_);
  return waiting_.size();
}

std::vector<RankCommand> CommandRelay::Take(size_t count) {
  const std::lock_guard lock(mutex_);
  const auto end = waiting_.begin() + count;
  std::vector<RankCommand> taken(std::move_iterator(waiting_.begin()), std::move_iterator{end});
  waiting_.erase(waiting_.begin(), end);
  return taken;
}

void CommandRelay::Queue(const std::string& text) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(wire::Decode<RankCommand>(text));
  group_.Wake();
}

void CommandRelay::Count(int from, const std::string& text) {
  auto [origin, serial, answer] = wire::Decode<RankCommand>(text);
  wire::Expect(origin >= 0 && origin < group_.ranks());
  Tally& tally = tallies_[{origin, serial}];
  tally.answers.resize(group_.ranks());
  tally.answers[from] = std::move(answer);
  if (++tally.count < group_.ranks()) return;
  group_.Send(origin, Topic::kAnswers, wire::Encode(Answers{serial, std::move(tally.answers)}));
  tallies_.erase({origin, serial});
}

void CommandRelay::Resolve(const std::string& text) {
  auto [serial, by_rank] = wire::Decode<Answers>(text);
  const std::lock_guard lock(mutex_);
  if (auto promise = promises_.extract(serial)) promise.mapped().set_value(std::move(by_rank));
}

void CommandRelay::Abandon(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  abandoned_ = cause;
  for (auto& [serial, promise] : std::exchange(promises_, {})) {
    promise.set_exception(std::make_exception_ptr(Error(cause)));
  }
}

}  // namespace waybill
