#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <unordered_set>

#include "server/http/message.h"

namespace waybill {

class Connection;

// The open connections of one server. Only its I/O thread may touch it.
class Connections {
 public:
  // Beyond `capacity` there is room for a `surplus`, each of which gets one answer.
  struct Room {
    size_t capacity = 0;
    size_t surplus = 0;
  };

  Connections(Room room, uint64_t max_body_bytes) : room_(room), max_body_bytes_(max_body_bytes) {}

  // Answers the socket's requests, one at a time, until it closes. `service` must last as long.
  void Serve(boost::asio::ip::tcp::socket socket, const HttpService& service);

  // Closes those that have waited for a request for at least `duration`.
  void CloseIdle(std::chrono::milliseconds duration);

  bool empty() const { return open_.empty(); }
  bool full() const { return open_.size() >= room_.capacity; }
  bool overfull() const { return open_.size() >= room_.capacity + room_.surplus; }

 private:
  friend class Connection;

  Room room_;
  uint64_t max_body_bytes_;
  std::unordered_set<Connection*> open_;
};

}  // namespace waybill
