#include "thread_transport.h"

#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/errors.h"

namespace waybill {
namespace {

// A sender lends its bytes until the receiver has copied them.
struct Switchboard {
  struct Rank {
    bool lost = false;
    std::vector<std::optional<std::span<const std::byte>>> offers;  // By receiver.
  };

  std::mutex mutex;  // Held while copying, so that a lost rank's bytes are never read.
  std::condition_variable changed;
  std::vector<Rank> ranks;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Switchboard> board, int rank)
      : board_(std::move(board)), rank_(rank), self_(board_->ranks[rank]) {}

  ~ThreadTransport() override { Stop(); }

  void Hop(std::span<const Transfer> transfers) override {
    std::unique_lock lock(board_->mutex);
    for (const Transfer& transfer : transfers) self_.offers[transfer.peer] = transfer.send;
    board_->changed.notify_all();
    for (const Transfer& transfer : transfers) {
      Switchboard::Rank& peer = board_->ranks[transfer.peer];
      auto& offer = peer.offers[rank_];
      Await(lock, transfer.peer, [&] { return offer && !peer.lost; });
      if (offer->size() > transfer.receive.size()) {
        Fail(fmt::format("rank {} sent more than was expected", transfer.peer));
      }
      std::ranges::copy(*offer, transfer.receive.begin());
      offer.reset();
      board_->changed.notify_all();
    }
    for (const Transfer& transfer : transfers) {
      Await(lock, transfer.peer, [&] { return !self_.offers[transfer.peer]; });
    }
  }

  void Stop() override {
    const std::scoped_lock lock(board_->mutex);
    Leave();
  }

 private:
  void Await(std::unique_lock<std::mutex>& lock, int peer, const auto& done) {
    board_->changed.wait(lock, [&] { return done() || self_.lost || board_->ranks[peer].lost; });
    if (self_.lost) Fail("the exchange was stopped");
    if (!done()) Fail(fmt::format("rank {} was lost", peer));
  }

  [[noreturn]] void Fail(const std::string& cause) {
    Leave();
    throw Error(cause);
  }

  void Leave() {
    self_.lost = true;
    board_->changed.notify_all();
  }

  std::shared_ptr<Switchboard> board_;
  int rank_;
  Switchboard::Rank& self_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> MakeThreadTransports(int ranks) {
  const auto board = std::make_shared<Switchboard>();
  board->ranks.resize(ranks);
  std::vector<std::unique_ptr<Transport>> transports;
  for (int rank = 0; rank < ranks; ++rank) {
    board->ranks[rank].offers.resize(ranks);
    transports.push_back(std::make_unique<ThreadTransport>(board, rank));
  }
  return transports;
}

}  // namespace waybill
