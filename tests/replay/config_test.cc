#include "replay/config.h"

#include <gmock/gmock.h>

#include "base/errors.h"
#include "replay/rollout.h"

namespace waybill {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(ReplayConfigTest, TakesFastDeploysDefaultsAndIgnoresWhatItIgnores) {
  const ReplayConfig config =
      ParseReplayConfig(R"({"local_store_dir": "None", "rdma_store_server": "", "other": [1]})");
  EXPECT_FALSE(config.enable_routing_replay || config.only_last_turn || config.use_fused_put);
  EXPECT_EQ(config.local_store_dir, "./routing_replay_output");
  EXPECT_TRUE(config.pad_to_max_len);
  EXPECT_EQ(config.routing_dtype, RoutingDtype::kInt32);
}

TEST(ReplayConfigTest, ReadsEveryKey) {
  const ReplayConfig config = ParseReplayConfig(R"({
      "enable_routing_replay": true, "routing_store_type": "local", "local_store_dir": "d",
      "only_last_turn": true, "use_fused_put": true, "debug_mode": true,
      "pad_to_max_len": false, "routing_dtype": "auto",
      "ttl_seconds": 5, "retry_seconds": 6, "max_queued_bytes": 7})");
  EXPECT_TRUE(config.enable_routing_replay && config.only_last_turn && config.use_fused_put);
  EXPECT_EQ(config.local_store_dir, "d");
  EXPECT_TRUE(config.debug_mode);
  EXPECT_FALSE(config.pad_to_max_len);
  EXPECT_EQ(config.routing_dtype, RoutingDtype::kAuto);
  EXPECT_EQ(config.ttl_seconds, 5);
  EXPECT_EQ(config.retry_seconds, 6);
  EXPECT_EQ(config.max_queued_bytes, 7);
}

TEST(ReplayConfigTest, RefusesByName) {
  const std::pair<const char*, const char*> cases[] = {
      {"{'a': 1}", "not a JSON object"},
      {"[]", "not a JSON object"},
      {R"({"routing_store_type": "s3"})", R"("routing_store_type": "s3")"},
      {R"({"routing_store_type": "rdma", "rdma_store_server": ""})", "rdma_store_server"},
      {R"({"routing_store_type": "redis"})", "redis_url"},
      {R"({"ttl_seconds": -1})", "from 0 to 2147483647"},
      {R"({"ttl_seconds": 2147483648})", "from 0 to 2147483647"},
      {R"({"max_queued_bytes": 1.5})", "whole number"},
      {R"({"debug_mode": 1})", R"("debug_mode": 1)"},
      {R"({"enable_routing_replay": "true"})", "use true or false"},
      {R"({"local_store_dir": 3})", R"("local_store_dir": 3)"},
      {R"({"local_store_dir": ""})", R"("local_store_dir": "")"},
      {R"({"routing_dtype": "int8"})", R"(use "int32" or "auto")"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { ParseReplayConfig(bad.first); },
                ThrowsMessage<ConfigError>(HasSubstr(bad.second)));
  }
}

TEST(ReplayConfigTest, NeverQuotesAPassword) {
  for (const char* json : {R"({"redis_url": "redis://:secret@host")",
                           R"({"routing_store_type": "redis", "redis_url": "redis://:secret"})",
                           R"({"routing_store_type": "rdma", "rdma_store_server": ["secret"]})"}) {
    EXPECT_THAT([&] { ParseReplayConfig(json); },
                ThrowsMessage<ConfigError>(testing::Not(HasSubstr("secret"))));
  }
}

TEST(RedisUrlTest, ReadsWhatRedisClientsRead) {
  const std::pair<const char*, RedisUrl> cases[] = {
      {"redis://host/", {.host = "host"}},
      {"redis://[::1]", {.host = "::1"}},
      {"redis://[::1]:7/2", {.host = "::1", .port = 7, .database = 2}},
      {"redis://:p@ss:/@host:1", {.host = "host", .port = 1, .password = "p@ss:/"}},
      {"redis://m%65:%40%zz%4@host", {.host = "host", .user = "me", .password = "@%zz%4"}},
  };
  for (const auto& [url, parts] : cases) EXPECT_TRUE(ParseRedisUrl(url) == parts) << url;
  for (const char* url :
       {"host:1", "rediss://host", "redis://", "redis://:1", "redis://word@host",
        "redis://host:65536", "redis://host/x", "redis://host?db=1", "redis://::1"}) {
    EXPECT_FALSE(ParseRedisUrl(url)) << url;
  }
}

TEST(RolloutIdTest, MustBeSafeAsAFileName) {
  using namespace std::string_literals;
  for (const std::string& id : {"_"s, "r3_chat-1.a:b=c+d"s, std::string(200, 'x')}) {
    EXPECT_NO_THROW(CheckRolloutId({}, "user", id)) << id;
  }
  for (const std::string& id : {""s, ".."s, ".meta"s, "-x"s, "a/b"s, "a@1"s, "a b"s, "a\n"s,
                                "a\0b"s, "\xff"s, std::string(201, 'x')}) {
    EXPECT_THAT([&] { CheckRolloutId({}, "user", id); },
                ThrowsMessage<RequestError>(HasSubstr("`user`")))
        << id;
  }
}

TEST(RolloutIdTest, NeedsATurnAndASegmentUnderOnlyLastTurn) {
  const ReplayConfig config{.only_last_turn = true};
  EXPECT_NO_THROW(CheckRolloutId(config, "user", "x:2:0:0"));
  for (const char* id :
       {"x", "x:1", "x:2:a:1", "x:2:-1:1", "x:2:1+1:1", "x:2:1:", "x:2:99999999999999999999:1"}) {
    EXPECT_THROW(CheckRolloutId(config, "user", id), RequestError) << id;
  }
  EXPECT_EQ(PreviousTurnId("x_epoch_15:2:2:1"), "x_epoch_15:2:1:1");
  EXPECT_EQ(PreviousTurnId("x:2:10:10"), "x:2:9:10");
  EXPECT_EQ(PreviousTurnId("x:2:0:1"), std::nullopt);
}

}  // namespace
}  // namespace waybill
