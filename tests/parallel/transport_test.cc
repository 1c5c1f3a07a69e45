#include <gmock/gmock.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>

#include "base/errors.h"
#include "transports.h"

namespace waybill {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Bytes = std::vector<std::byte>;

constexpr size_t kLarge = 1 << 20;  // Too large to be sent before it is asked for.

void Swap(Transport& transport, int peer, size_t send_size = 8, size_t receive_size = 8) {
  const Bytes send(send_size);
  Bytes receive(receive_size);
  transport.Hop(std::array{Transfer{peer, send, receive}});
}

std::string WireName(const testing::TestParamInfo<Wire>& test) {
  return std::array{"threads", "ucx_memory", "ucx_tcp"}[test.index];
}

class TransportTest : public testing::TestWithParam<Wire> {};
INSTANTIATE_TEST_SUITE_P(, TransportTest,
                         testing::Values(Wire::kThreads, Wire::kUcxSharedMemory, Wire::kUcxTcp),
                         WireName);

// Each rank leaves as soon as it is done, while others may still be receiving.
TEST_P(TransportTest, MessagesOfAnySizeArriveInOrderAndTouchNothingBeyondThem) {
  constexpr int kRanks = 3;
  const auto message = [](int from, int to, int hop) {
    constexpr std::array<size_t, 5> kSizes = {0, 16, 9000, 70'000, kLarge};
    return Bytes(kSizes[(from + hop) % kSizes.size()], std::byte(1 + from + 3 * to + 9 * hop));
  };
  Transports transports = MakeTransports(GetParam(), kRanks);
  const auto errors = ErrorsOfRanks(kRanks, [&](int rank) {
    const std::unique_ptr<Transport> transport = std::move(transports[rank]);
    const int next = (rank + 1) % kRanks;
    const int last = (rank + 2) % kRanks;
    for (int hop = 0; hop < 12; ++hop) {
      const std::array sent = {message(rank, next, hop), message(rank, last, hop)};
      std::array received = {Bytes(kLarge), Bytes(kLarge)};
      transport->Hop(
          std::array{Transfer{next, sent[0], received[0]}, Transfer{last, sent[1], received[1]}});
      std::array expected = {message(next, rank, hop), message(last, rank, hop)};
      for (Bytes& bytes : expected) bytes.resize(kLarge);
      EXPECT_TRUE(received == expected) << "rank " << rank << ", hop " << hop;
    }
  });
  EXPECT_THAT(errors, Each(""));
}

TEST_P(TransportTest, StopEndsAWaitAndEveryLaterHop) {
  const Transports transports = MakeTransports(GetParam(), 2);
  const auto errors = ErrorsOfRanks(2, [&](int thread) {
    if (thread == 0) return Swap(*transports[0], 1, kLarge);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    transports[0]->Stop();
  });
  EXPECT_THAT(errors, ElementsAre(HasSubstr("stopped"), ""));
  EXPECT_THROW(Swap(*transports[0], 1), Error);
}

TEST_P(TransportTest, AMessageThatIsTooLongFailsItsReceiver) {
  Transports transports = MakeTransports(GetParam(), 2);
  const auto errors = ErrorsOfRanks(2, [&](int rank) {
    const std::unique_ptr<Transport> transport = std::move(transports[rank]);
    Swap(*transport, 1 - rank, 8 + rank);
  });
  EXPECT_THAT(errors[0], HasSubstr("rank 1"));
}

TEST(ThreadTransportTest, APeerThatLeavesFailsTheHopThatNeedsIt) {
  Transports transports = MakeThreadTransports(2);
  const auto errors = ErrorsOfRanks(2, [&](int rank) {
    const std::unique_ptr<Transport> transport = std::move(transports[rank]);
    for (int hop = 0; hop < 2 - rank; ++hop) Swap(*transport, 1 - rank);
  });
  EXPECT_THAT(errors, ElementsAre(HasSubstr("rank 1 was lost"), ""));
}

// Swaps addresses through a socket that keeps messages whole.
std::unique_ptr<Transport> JoinOtherProcess(int rank, int socket) {
  auto transport = MakeUcxTransport(/*loopback_only=*/true);
  std::array<std::string, 2> addresses;
  const std::string& own = addresses[rank] = transport->address();
  std::string& other = addresses[1 - rank] = std::string(1 << 16, '\0');
  EXPECT_EQ(write(socket, own.data(), own.size()), std::ssize(own));
  other.resize(read(socket, other.data(), other.size()));
  transport->Connect(rank, addresses);
  return transport;
}

TEST(UcxTest, AKilledProcessFailsTheHopThatNeedsIt) {
  for (const char* wire : {"sm", "tcp"}) {
    setenv("UCX_TLS", wire, /*overwrite=*/1);
    std::array<int, 2> sockets = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    const int rank = child == 0 ? 1 : 0;
    close(sockets[1 - rank]);
    if (rank == 1) {
      ErrorsOfRanks(1, [&](int /*thread*/) {
        const auto transport = JoinOtherProcess(1, sockets[1]);
        while (true) Swap(*transport, 0);
      });
      _exit(1);
    }
    const auto transport = JoinOtherProcess(0, sockets[0]);
    EXPECT_NO_THROW(Swap(*transport, 1));
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    const auto go_on = [&] {
      for (int hop = 0; hop < 2; ++hop) Swap(*transport, 1);  // One message may be on its way.
    };
    EXPECT_THAT(go_on, testing::ThrowsMessage<Error>(HasSubstr("rank 1 was lost"))) << wire;
    close(sockets[0]);
  }
  unsetenv("UCX_TLS");
}

TEST(UcxTest, SighupStillEndsTheProcess) {
  MakeUcxTransport(/*loopback_only=*/true);
  struct sigaction action = {};
  sigaction(SIGHUP, nullptr, &action);
  EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
}

TEST(UcxTest, ASettingThatLeavesNoTransportIsRefused) {
  setenv("UCX_TLS", "pigeon", /*overwrite=*/1);
  EXPECT_THAT([] { MakeUcxTransport(/*loopback_only=*/true); },
              testing::ThrowsMessage<ConfigError>(HasSubstr("UCX_ environment")));
  unsetenv("UCX_TLS");
}

}  // namespace
}  // namespace waybill
