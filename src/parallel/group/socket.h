// Descriptors that never block, are closed on exec, and raise no signals.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <utility>

struct pollfd;

namespace waybill {

using Duration = std::chrono::steady_clock::duration;
using Instant = std::chrono::steady_clock::time_point;

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

// A flag that Poll() can wait for. Thread-safe.
class Bell {
 public:
  Bell();

  void Ring() const;
  void Silence() const;
  int number() const { return descriptor_.number(); }

 private:
  Descriptor descriptor_;
};

// Returns at the first event, or the deadline, or for no reason.
void Poll(std::span<pollfd> watched, Instant deadline = Instant::max());

// `host` is a name or an address. These three throw ConfigError if it stands for nothing.
bool IsOwnAddress(const std::string& host);
// Port 0 picks a free one. Throws ConfigError.
Descriptor Listen(const std::string& host, int port);
// Tries again and again. Empty if nobody has answered by the deadline.
Descriptor Connect(const std::string& host, int port, Instant deadline);

int PortOf(const Descriptor& listener);
// Empty if nobody is waiting.
Descriptor Accept(const Descriptor& listener);

}  // namespace waybill
