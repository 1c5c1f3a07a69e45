#include "server/access.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace waybill {
namespace {

using testing::HasSubstr;

HttpRequest From(std::string peer, const std::string& key = "") {
  HttpRequest request{.peer = std::move(peer)};
  if (!key.empty()) request.headers["authorization"] = "Bearer " + key;
  return request;
}

TEST(AccessTest, ControlIsForThisHostAndTheNamedNetworks) {
  const Access access({.control_allow = {"192.0.2.64/26", "198.51.100.7", "2001:db8::/33"}});
  for (const char* peer :
       {"127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "192.0.2.64", "192.0.2.127",
        "::ffff:192.0.2.70", "198.51.100.7", "2001:db8:7fff::1"}) {
    EXPECT_FALSE(access.CheckControl(From(peer))) << peer;
  }
  for (const char* peer : {"", "128.0.0.1", "::", "::2", "::127.0.0.1", "192.0.2.63", "192.0.2.128",
                           "198.51.100.6", "2001:db8:8000::1"}) {
    const Failure refusal = access.CheckControl(From(peer)).value_or(Failure());
    EXPECT_EQ(refusal.status, 403) << peer;
    EXPECT_THAT(refusal.message,
                testing::AllOf(HasSubstr("--control-allow"), HasSubstr("--admin-api-key")));
  }
}

TEST(AccessTest, OnlyTheAdminKeyOpensControlToOtherHosts) {
  const Access access({.api_key = "user", .admin_api_key = "admin"});
  EXPECT_FALSE(access.CheckControl(From("192.0.2.1", "admin")));
  EXPECT_FALSE(access.CheckKey(From("192.0.2.1", "admin")));
  for (const char* key : {"", "user", "admi", "adminadmin"}) {
    EXPECT_TRUE(access.CheckControl(From("192.0.2.1", key))) << key;
  }
  HttpRequest blank = From("192.0.2.1");
  blank.headers["authorization"] = "Bearer ";
  EXPECT_TRUE(Access(ServerOptions()).CheckControl(blank));
}

TEST(AccessTest, ABadNetworkIsRefused) {
  for (const char* network : {"", "10", "10.0.0", "10.0.0.0/", "10.0.0.0/33", "10.0.0.0/-1",
                              "10.0.0.0/8x", "::/129", "localhost"}) {
    EXPECT_THROW(Access({.control_allow = {network}}), ConfigError) << network;
  }
}

}  // namespace
}  // namespace waybill
