#include "parallel/group/socket.h"

#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>

#include "base/errors.h"

namespace waybill {
namespace {

constexpr std::chrono::milliseconds kRetryInterval(50);
constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kBacklog = 4096;  // Older headers have a SOMAXCONN of 128.

using Address = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Address Resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) {
    throw ConfigError(fmt::format("--ips has {:?}, which names no address ({}); check its spelling",
                                  host, gai_strerror(status)));
  }
  return {found, freeaddrinfo};
}

void TurnOn(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.number(), level, option, &on, sizeof(on));
}

Descriptor OpenSocket(const Address& address) {
  Descriptor opened(socket(address->ai_family, SOCK_STREAM | kFlags, 0));
  if (opened) TurnOn(opened, IPPROTO_TCP, TCP_NODELAY);
  return opened;
}

bool Bind(const Descriptor& socket, const Address& address) {
  return socket && bind(socket.number(), address->ai_addr, address->ai_addrlen) == 0;
}

bool TryToConnect(const Descriptor& socket, const Address& address, Instant deadline) {
  if (!socket) return false;
  if (connect(socket.number(), address->ai_addr, address->ai_addrlen) == 0) return true;
  if (errno != EINPROGRESS) return false;
  pollfd watched{.fd = socket.number(), .events = POLLOUT};
  Poll({&watched, 1}, deadline);
  return watched.revents == POLLOUT;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Bell::Bell() : descriptor_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!descriptor_) throw std::system_error(errno, std::generic_category(), "eventfd");
}

void Bell::Ring() const { eventfd_write(number(), 1); }

void Bell::Silence() const {
  eventfd_t rings = 0;
  eventfd_read(number(), &rings);
}

void Poll(std::span<pollfd> watched, Instant deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Instant::clock::now());
  poll(watched.data(), watched.size(), std::clamp<int64_t>(left.count(), 0, INT32_MAX));
}

bool IsOwnAddress(const std::string& host) {
  const Address address = Resolve(host, 0);
  return Bind(OpenSocket(address), address);
}

Descriptor Listen(const std::string& host, int port) {
  const Address address = Resolve(host, port);
  Descriptor listener = OpenSocket(address);
  if (listener) TurnOn(listener, SOL_SOCKET, SO_REUSEADDR);
  if (Bind(listener, address) && listen(listener.number(), kBacklog) == 0) return listener;
  throw ConfigError(fmt::format(
      "rank 0 cannot listen on port {} of {}: {}; choose another --rendezvous-port, and put node "
      "0's own address first in --ips",
      port, host, std::strerror(errno)));
}

Descriptor Connect(const std::string& host, int port, Instant deadline) {
  const Address address = Resolve(host, port);
  while (Instant::clock::now() < deadline) {
    Descriptor socket = OpenSocket(address);
    if (TryToConnect(socket, address, deadline)) return socket;
    std::this_thread::sleep_for(kRetryInterval);
  }
  return Descriptor();
}

int PortOf(const Descriptor& listener) {
  sockaddr_in6 address{};  // IPv4 has its port in the same place.
  socklen_t size = sizeof(address);
  getsockname(listener.number(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

Descriptor Accept(const Descriptor& listener) {
  Descriptor accepted(accept4(listener.number(), nullptr, nullptr, kFlags));
  if (accepted) TurnOn(accepted, IPPROTO_TCP, TCP_NODELAY);
  return accepted;
}

}  // namespace waybill
