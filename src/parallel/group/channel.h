#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <string_view>

#include "parallel/group/socket.h"

namespace waybill {

// Whole frames over a connection, buffered both ways. Nothing blocks. Not thread-safe.
class Channel {
 public:
  Channel() = default;
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  // False once the other end has gone. Frames that came before can still be taken.
  bool open() const { return static_cast<bool>(socket_); }
  void Close();

  // What the socket does not take at once waits for Flush().
  void Send(std::string_view frame);
  void Flush();
  bool flushed() const { return outgoing_.empty(); }

  // Reads some of what has arrived. False if that was nothing.
  bool Receive();
  size_t buffered() const { return incoming_.size() - taken_; }
  std::optional<std::string> TakeFrame();

  // What to Poll() for.
  pollfd interest() const;

 private:
  Descriptor socket_;
  std::string outgoing_;
  size_t sent_ = 0;
  std::string incoming_;
  size_t taken_ = 0;
};

}  // namespace waybill
