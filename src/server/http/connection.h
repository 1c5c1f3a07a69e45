#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

#include "server/http/message.h"

namespace waybill {

class Connection;

// The open connections of one server. Only its I/O thread may touch it.
class Connections {
 public:
  // Up to `capacity` requests may stay open. A `surplus` of connections lets others be answered.
  struct Room {
    size_t capacity = 0;
    size_t surplus = 0;
  };

  Connections(Room room, uint64_t max_body_bytes) : room_(room), max_body_bytes_(max_body_bytes) {}

  // Answers the socket's requests, one at a time, until it closes. `service` must last as long.
  void Serve(boost::asio::ip::tcp::socket socket, const HttpService& service);

  // Closes those that are waiting for a request.
  void CloseIdle();
  // Likewise, with a 429, but only those that have waited for at least `duration`.
  void EvictIdle(std::chrono::milliseconds duration);

  bool empty() const { return open_ == 0; }
  bool full() const { return open_ >= room_.capacity; }
  bool overfull() const { return open_ >= room_.capacity + room_.surplus; }

 private:
  friend class Connection;

  size_t open_requests() const { return open_ - idle_since_.size(); }

  Room room_;
  uint64_t max_body_bytes_;
  size_t open_ = 0;
  // Of those that wait for their client.
  std::unordered_map<Connection*, std::chrono::steady_clock::time_point> idle_since_;
};

}  // namespace waybill
