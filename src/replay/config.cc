#include "replay/config.h"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "base/errors.h"
#include "base/json_text.h"

namespace waybill {
namespace {

using Json = nlohmann::json;

[[noreturn]] void Refuse(const Json& config, const char* key, std::string_view remedy) {
  const Json& value = config.at(key);
  throw ConfigError(fmt::format("--routing-replay-config has \"{}\": {}; {}", key,
                                value.is_structured() ? value.type_name() : value.dump(), remedy));
}

bool IsSet(const Json& config, const char* key) {
  return config.contains(key) && !config[key].is_null() && config[key] != "None";
}

bool Flag(const Json& config, const char* key, bool fallback) {
  if (!IsSet(config, key)) return fallback;
  if (!config[key].is_boolean()) Refuse(config, key, "use true or false");
  return config[key].get<bool>();
}

std::string Text(const Json& config, const char* key, const std::string& fallback) {
  if (!IsSet(config, key)) return fallback;
  if (!config[key].is_string()) Refuse(config, key, "use a string");
  std::string text = config[key].get<std::string>();
  if (text.empty() || text.find('\0') != std::string::npos) {
    Refuse(config, key, "use a string that is not empty and has no NUL");
  }
  return text;
}

template <typename Integer>
Integer Count(const Json& config, const char* key, Integer fallback) {
  if (!IsSet(config, key)) return fallback;
  if (!config[key].is_number_unsigned() || !std::in_range<Integer>(config[key].get<uint64_t>())) {
    Refuse(config, key,
           fmt::format("use a whole number from 0 to {}", std::numeric_limits<Integer>::max()));
  }
  return config[key].get<Integer>();
}

[[noreturn]] void RefuseAddress(const char* key) {
  throw ConfigError(fmt::format(
      "--routing-replay-config lacks a valid \"{}\", which its routing_store_type needs; write "
      "redis://[[user]:password@]host[:port][/db]",
      key));
}

std::string Address(const Json& config, const char* key) {
  if (!IsSet(config, key) || !config[key].is_string() || config[key] == "") RefuseAddress(key);
  return config[key].get<std::string>();
}

RedisUrl RedisAddress(const Json& config, const char* key) {
  std::optional<RedisUrl> url = ParseRedisUrl(Address(config, key));
  if (!url) RefuseAddress(key);
  return std::move(*url);
}

StoreType ParseStoreType(const Json& config) {
  const std::string name = Text(config, "routing_store_type", "local");
  if (name == "local") return StoreType::kLocal;
  if (name == "redis") return StoreType::kRedis;
  if (name == "rdma") return StoreType::kRdma;
  if (name == "response") return StoreType::kResponse;
  Refuse(config, "routing_store_type", R"(use "local", "redis", "rdma" or "response")");
}

RoutingDtype ParseDtype(const Json& config) {
  const std::string name = Text(config, "routing_dtype", "int32");
  if (name == "int32") return RoutingDtype::kInt32;
  if (name == "auto") return RoutingDtype::kAuto;
  Refuse(config, "routing_dtype", R"(use "int32" or "auto")");
}

}  // namespace

ReplayConfig ParseReplayConfig(std::string_view json) {
  const Json given =
      ParseJsonFlag("--routing-replay-config", json,
                    R"({"enable_routing_replay": true, "local_store_dir": "./traces"})");
  const ReplayConfig defaults;
  const StoreType type = ParseStoreType(given);
  return {
      .enable_routing_replay = Flag(given, "enable_routing_replay", defaults.enable_routing_replay),
      .routing_store_type = type,
      .local_store_dir = Text(given, "local_store_dir", defaults.local_store_dir),
      .rdma_store_server = type == StoreType::kRdma ? Address(given, "rdma_store_server") : "",
      .only_last_turn = Flag(given, "only_last_turn", defaults.only_last_turn),
      .use_fused_put = Flag(given, "use_fused_put", defaults.use_fused_put),
      .debug_mode = Flag(given, "debug_mode", defaults.debug_mode),
      .pad_to_max_len = Flag(given, "pad_to_max_len", defaults.pad_to_max_len),
      .routing_dtype = ParseDtype(given),
      .redis_url = type == StoreType::kRedis ? RedisAddress(given, "redis_url") : RedisUrl(),
      .ttl_seconds = Count(given, "ttl_seconds", defaults.ttl_seconds),
      .retry_seconds = Count(given, "retry_seconds", defaults.retry_seconds),
      .max_queued_bytes = Count(given, "max_queued_bytes", defaults.max_queued_bytes),
  };
}

}  // namespace waybill
