#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/failure.h"
#include "server/http/message.h"
#include "server/server.h"

namespace waybill {

// Who may call what. Each check gives the refusal, if there is one. Immutable.
class Access {
 public:
  // Throws ConfigError for a bad --control-allow.
  explicit Access(const ServerOptions& options);

  std::optional<Failure> CheckKey(const HttpRequest& request) const;
  // Trainers send no key to the control routes, so a trusted address will do for these.
  std::optional<Failure> CheckControl(const HttpRequest& request) const;

 private:
  using Address = std::array<uint8_t, 16>;  // IPv4 is mapped into IPv6.
  struct Network {
    Address address = {};
    int bits = 0;

    bool Holds(const Address& other) const;
  };

  static std::optional<Address> ParseAddress(const std::string& text);
  static Network ParseNetwork(const std::string& text);

  std::string api_key_, admin_api_key_;
  std::vector<Network> trusted_;
};

}  // namespace waybill
