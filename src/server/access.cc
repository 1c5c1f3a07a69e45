#include "server/access.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <charconv>

namespace waybill {
namespace {

// Takes a time that does not tell where they differ.
bool EqualsSecret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ secret[i % secret.size()];
  return difference == 0;
}

bool Bears(const HttpRequest& request, std::string_view key) {
  constexpr std::string_view kScheme = "Bearer ";
  const auto header = request.headers.find("authorization");
  return !key.empty() && header != request.headers.end() &&
         strncasecmp(header->second.c_str(), kScheme.data(), kScheme.size()) == 0 &&
         EqualsSecret(std::string_view(header->second).substr(kScheme.size()), key);
}

// A page's GET to a plain http:// address has neither of the first two, unless that is loopback by
// its name.
bool IsFromBrowser(const HttpRequest& request) {
  const auto agent = request.headers.find("user-agent");
  return request.headers.contains("origin") || request.headers.contains("sec-fetch-site") ||
         (agent != request.headers.end() && agent->second.starts_with("Mozilla/"));
}

}  // namespace

Access::Access(const ServerOptions& options)
    : api_key_(options.api_key),
      admin_api_key_(options.admin_api_key),
      trusted_{ParseNetwork("127.0.0.0/8"), ParseNetwork("::1")} {
  for (const std::string& network : options.control_allow) {
    trusted_.push_back(ParseNetwork(network));
  }
}

std::optional<Failure> Access::CheckKey(const HttpRequest& request) const {
  if (api_key_.empty() || Bears(request, api_key_) || Bears(request, admin_api_key_)) return {};
  return Failure{401, "send the server's --api-key in the header \"Authorization: Bearer KEY\""};
}

std::optional<Failure> Access::CheckControl(const HttpRequest& request) const {
  // Any page that is open on a trusted host could otherwise make its browser call them.
  if (IsFromBrowser(request)) {
    return Failure{403,
                   "a browser may not call a control route; send no Origin or Sec-Fetch-Site, and "
                   "no User-Agent that starts with Mozilla/"};
  }
  const std::optional<Address> peer = ParseAddress(request.peer);
  const auto holds_peer = [&](const Network& network) { return peer && network.Holds(*peer); };
  if (std::ranges::any_of(trusted_, holds_peer) || Bears(request, admin_api_key_)) return {};
  return Failure{403, fmt::format("{} may not call a control route; start the server with "
                                  "--control-allow for its network, or send --admin-api-key in the "
                                  "header \"Authorization: Bearer KEY\"",
                                  request.peer)};
}

bool Access::Network::Holds(const Address& other) const {
  for (int bit = 0; bit < bits; ++bit) {
    if (((address[bit / 8] ^ other[bit / 8]) & 0x80 >> bit % 8) != 0) return false;
  }
  return true;
}

std::optional<Access::Address> Access::ParseAddress(const std::string& text) {
  const bool v4 = text.find(':') == std::string::npos;
  const std::string v6 = v4 ? "::ffff:" + text : text.substr(0, text.find('%'));
  Address address;
  if (inet_pton(AF_INET6, v6.c_str(), address.data()) != 1) return std::nullopt;
  if (v4 && text.find('.') == std::string::npos) return std::nullopt;  // It passed as hexadecimal.
  return address;
}

Access::Network Access::ParseNetwork(const std::string& text) {
  const size_t slash = text.find('/');
  const std::optional<Address> address = ParseAddress(text.substr(0, slash));
  const int width = text.find(':') == std::string::npos ? 32 : 128;
  int bits = width;
  if (slash != std::string::npos) {
    const char* const end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + slash + 1, end, bits);
    if (error != std::errc() || stop != end) bits = -1;
  }
  if (address && bits >= 0 && bits <= width) return {*address, 128 - width + bits};
  throw ConfigError(fmt::format(
      "--control-allow is {:?}; use an address or a network, such as 10.0.0.0/8", text));
}

}  // namespace waybill
