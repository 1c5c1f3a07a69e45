#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "server/http/message.h"

namespace waybill {

// HTTP/1.1 on one I/O thread of its own. Connections are kept alive for as long as descriptors
// last; past that, idle ones are closed for new clients. Some descriptors are kept from requests
// that stay, so a new client is always heard. It must outlive the responders that it hands out.
class HttpServer {
 public:
  // Raises the process's limit on open files as far as it may.
  explicit HttpServer(uint64_t max_body_bytes);
  ~HttpServer();

  // Starts serving, and returns the URL with the actual port: 0 picks a free one. Throws
  // ConfigError, naming `port_flag`, if the address cannot be had.
  std::string Listen(const std::string& host, int port, std::string_view port_flag,
                     HttpService service);

  // Runs `callback` on the I/O thread at the next SIGINT or SIGTERM. The one after that has its
  // default effect.
  void OnStopSignal(std::function<void()> callback);

  // Gives open requests up to `grace` to be answered, then stops. No callback runs afterwards.
  void Stop(std::chrono::milliseconds grace);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace waybill
