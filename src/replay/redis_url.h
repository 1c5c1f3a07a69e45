#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace waybill {

// `user` and `password` must appear in no message.
struct RedisUrl {
  std::string host;
  int port = 6379;
  int database = 0;
  std::string user;
  std::string password;

  bool operator==(const RedisUrl&) const = default;
};

// Reads redis://[[user]:password@]host[:port][/db], with percent escapes in the user and the
// password, and an IPv6 host in brackets. Empty for anything else.
std::optional<RedisUrl> ParseRedisUrl(std::string_view url);

}  // namespace waybill
