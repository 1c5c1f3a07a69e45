#pragma once

#include <memory>
#include <span>
#include <string>

#include "device/exchange.h"

namespace waybill {

// Tagged UCX messages between processes: by shared memory within a host, and else by the network.
// It notices a process that dies, but not one that hangs. One thread at a time may use it, but for
// Stop(). After a hop has thrown, every later one does.
class UcxTransport : public Transport {
 public:
  // Opaque bytes, for the other ranks' Connect().
  virtual std::string address() const = 0;

  // Call once, with every rank's address by rank. It waits for nobody. Throws Error if a rank
  // cannot be reached.
  virtual void Connect(int rank, std::span<const std::string> addresses) = 0;
};

// With `loopback_only` it opens no other network device, unless UCX_NET_DEVICES names one. Throws
// ConfigError if UCX cannot be loaded or started.
std::unique_ptr<UcxTransport> MakeUcxTransport(bool loopback_only);

}  // namespace waybill
