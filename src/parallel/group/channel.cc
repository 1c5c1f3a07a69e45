#include "parallel/group/channel.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "base/wire.h"

namespace waybill {
namespace {

bool MayTryAgain() { return errno == EAGAIN || errno == EINTR; }

// Amortised, so that a long backlog is not moved again and again.
void DropUsed(std::string& buffer, size_t& used) {
  if (used >= buffer.size() - used) buffer.erase(0, std::exchange(used, 0));
}

}  // namespace

void Channel::Close() {
  socket_ = Descriptor();
  outgoing_.clear();
  sent_ = 0;
}

void Channel::Send(std::string_view frame) {
  if (!open()) return;
  wire::Put<uint64_t>(outgoing_, frame.size());
  outgoing_ += frame;
  Flush();
}

// A lost connection is left for Receive() to find, after the other end's last words.
void Channel::Flush() {
  if (flushed()) return;
  const size_t left = outgoing_.size() - sent_;
  const ssize_t bytes = send(socket_.number(), &outgoing_[sent_], left, MSG_NOSIGNAL);
  if (bytes < 0 && MayTryAgain()) return;
  sent_ += bytes < 0 ? left : bytes;
  DropUsed(outgoing_, sent_);
}

bool Channel::Receive() {
  if (!open()) return false;
  std::array<char, 1 << 16> piece;
  const ssize_t bytes = recv(socket_.number(), piece.data(), piece.size(), 0);
  if (bytes > 0) {
    incoming_.append(piece.data(), bytes);
  } else if (bytes == 0 || !MayTryAgain()) {
    Close();
  }
  return bytes > 0;
}

std::optional<std::string> Channel::TakeFrame() {
  std::string_view rest = std::string_view(incoming_).substr(taken_);
  if (rest.size() < sizeof(uint64_t)) return std::nullopt;
  const auto size = wire::Take<uint64_t>(rest);
  if (rest.size() < size) return std::nullopt;
  std::string frame(rest.substr(0, size));
  taken_ += sizeof(uint64_t) + size;
  DropUsed(incoming_, taken_);
  return frame;
}

pollfd Channel::interest() const {
  return {.fd = socket_.number(), .events = static_cast<short>(POLLIN | (flushed() ? 0 : POLLOUT))};
}

}  // namespace waybill
