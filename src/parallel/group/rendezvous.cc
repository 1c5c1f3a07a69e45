#include "parallel/group/rendezvous.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <list>

#include "base/errors.h"
#include "base/wire.h"

namespace waybill {
namespace {

constexpr std::string_view kGreeting = "waybill rank\n";
constexpr size_t kLongestHello = 256;
constexpr size_t kLongestVerdict = 4096;
constexpr size_t kMostStrangers = 256;
constexpr int kTimeoutsToArrive = 10;

// Follows the greeting. Its form must never change, or versions could not tell each other apart.
struct Hello {
  std::string version;
  int32_t ranks = 0;
  int32_t rank = 0;
  uint8_t for_gathers = 0;
};

struct Caller {
  Channel channel;
  std::optional<Hello> hello;
};

std::optional<Hello> ReadHello(std::string_view frame) {
  if (!frame.starts_with(kGreeting)) return std::nullopt;
  try {
    auto hello = wire::Decode<Hello>(frame.substr(kGreeting.size()));
    if (hello.rank > 0 && hello.rank < hello.ranks && hello.for_gathers <= 1) return hello;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Duration Patience(const GroupOptions& options) {
  return std::chrono::duration_cast<Duration>(options.timeout * kTimeoutsToArrive);
}

// Rank 0's side. Its verdict is an empty frame, or else the reason for a refusal.
class Reception {
 public:
  Reception(const GroupOptions& options, Descriptor listener)
      : options_(options), listener_(std::move(listener)) {}

  void Fill(Contacts& contacts) {
    const Instant deadline = Instant::clock::now() + Patience(options_);
    for (std::vector<int> absent = Absent(); !absent.empty(); absent = Absent()) {
      if (Instant::clock::now() >= deadline) {
        Refuse(
            fmt::format("rank {} did not arrive within {} times --rank-timeout; start every "
                        "node, with the same --ips and --rendezvous-port",
                        fmt::join(absent, ", "), kTimeoutsToArrive));
      }
      HearCallers(deadline);
      callers_.remove_if([](const Caller& caller) { return !caller.channel.open(); });
      TakeCall();
    }
    for (auto& [channel, hello] : callers_) {
      if (!hello) continue;
      if (!hello->for_gathers) channel.Send("");
      auto& channels = hello->for_gathers ? contacts.gathers : contacts.messages;
      channels[hello->rank] = std::move(channel);
    }
  }

 private:
  std::vector<int> Absent() const {
    std::vector<int> calls(options_.ranks);
    for (const Caller& caller : callers_) {
      if (caller.hello) ++calls[caller.hello->rank];
    }
    std::vector<int> absent;
    for (int rank = 1; rank < options_.ranks; ++rank) {
      if (calls[rank] < 2) absent.push_back(rank);
    }
    return absent;
  }

  void HearCallers(Instant deadline) {
    std::vector<pollfd> watched = {{.fd = listener_.number(), .events = POLLIN}};
    for (const Caller& caller : callers_) watched.push_back(caller.channel.interest());
    Poll(watched, deadline);
    size_t index = 0;
    for (Caller& caller : callers_) {
      if (watched[++index].revents != 0) Hear(caller);
    }
  }

  void TakeCall() {
    Descriptor socket = Accept(listener_);
    if (!socket) return;
    const auto is_stranger = [](const Caller& caller) { return !caller.hello; };
    if (std::cmp_greater_equal(std::ranges::count_if(callers_, is_stranger), kMostStrangers)) {
      callers_.erase(std::ranges::find_if(callers_, is_stranger));
    }
    callers_.push_back({.channel = Channel(std::move(socket))});
  }

  void Hear(Caller& caller) {
    if (!caller.channel.Receive()) return;
    if (caller.hello || caller.channel.buffered() > kLongestHello) return caller.channel.Close();
    const std::optional<std::string> frame = caller.channel.TakeFrame();
    if (!frame) return;
    const std::optional<Hello> hello = ReadHello(*frame);
    if (!hello) return caller.channel.Close();
    Check(*hello);
    caller.hello = hello;
  }

  void Check(const Hello& hello) {
    if (hello.version != options_.version) {
      Refuse(
          fmt::format("waybill's version is {:?} on rank {} but {:?} on rank 0; install the "
                      "same on every node",
                      hello.version, hello.rank, options_.version));
    }
    if (hello.ranks != options_.ranks) {
      Refuse(Mismatch("--data-parallel-size", hello.rank, std::to_string(hello.ranks),
                      std::to_string(options_.ranks)));
    }
    for (const auto& [channel, known] : callers_) {
      if (channel.open() && known && known->rank == hello.rank &&
          known->for_gathers == hello.for_gathers) {
        Refuse(
            fmt::format("rank {} arrived twice; give each node its own --node-rank", hello.rank));
      }
    }
  }

  [[noreturn]] void Refuse(const std::string& reason) {
    while (Descriptor socket = Accept(listener_)) Channel(std::move(socket)).Send(reason);
    for (Caller& caller : callers_) caller.channel.Send(reason);
    throw ConfigError(reason);
  }

  const GroupOptions& options_;
  Descriptor listener_;
  std::list<Caller> callers_;
};

void Call(const GroupOptions& options, Contacts& contacts) {
  const Instant deadline = Instant::clock::now() + Patience(options);
  const auto no_answer = [&] {
    return ConfigError(fmt::format(
        "rank 0 did not form a group at port {} of {}; start every node within {} times "
        "--rank-timeout, with the same --ips and --rendezvous-port",
        options.port, options.host, kTimeoutsToArrive));
  };
  Channel& channel = contacts.messages[0];
  // Both first: a hello can end in a refusal, after which nobody listens.
  for (Channel* end : {&channel, &contacts.gathers[0]}) {
    *end = Channel(Connect(options.host, options.port, deadline));
    if (!end->open()) throw no_answer();
  }
  for (Channel* end : {&channel, &contacts.gathers[0]}) {
    const Hello hello{options.version, options.ranks, options.rank, end != &channel};
    end->Send(std::string(kGreeting) + wire::Encode(hello));
  }
  // Rank 0 began to wait earlier, so its own verdict comes first.
  const Instant latest = Instant::clock::now() + Patience(options) + std::chrono::seconds(1);
  std::optional<std::string> verdict;
  while (!(verdict = channel.TakeFrame())) {
    if (!channel.open() || channel.buffered() > kLongestVerdict || Instant::clock::now() > latest) {
      throw no_answer();
    }
    pollfd watched = channel.interest();
    Poll({&watched, 1}, latest);
    channel.Receive();
  }
  if (!verdict->empty()) throw ConfigError(*verdict);
}

}  // namespace

std::string Mismatch(std::string_view name, int rank, std::string_view value,
                     std::string_view first_value) {
  return fmt::format("{} is {} on rank {} but {} on rank 0; start every node alike", name, value,
                     rank, first_value);
}

Contacts Rendezvous(const GroupOptions& options, Descriptor listener) {
  Contacts contacts{std::vector<Channel>(options.ranks), std::vector<Channel>(options.ranks)};
  if (options.rank == 0) {
    Reception(options, std::move(listener)).Fill(contacts);
  } else {
    Call(options, contacts);
  }
  return contacts;
}

}  // namespace waybill
