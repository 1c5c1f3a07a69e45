#include "replay/config.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string>

#include "base/errors.h"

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

StoreType ParseStoreType(const Json& config) {
  const std::string name = Text(config, "routing_store_type", "local");
  if (name == "local") return StoreType::kLocal;
  if (name == "response") return StoreType::kResponse;
  Refuse(config, "routing_store_type", R"(use "local" or "response")");
}

RoutingDtype ParseDtype(const Json& config) {
  const std::string name = Text(config, "routing_dtype", "int32");
  if (name == "int32") return RoutingDtype::kInt32;
  if (name == "auto") return RoutingDtype::kAuto;
  Refuse(config, "routing_dtype", R"(use "int32" or "auto")");
}

}  // namespace

ReplayConfig ParseReplayConfig(std::string_view json) {
  const Json given = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (!given.is_object()) {
    throw ConfigError(fmt::format(
        "--routing-replay-config is '{}', which is not a JSON object; write, for example, '{}'",
        json, R"({"enable_routing_replay": true, "local_store_dir": "./traces"})"));
  }
  if (Flag(given, "debug_mode", false)) {
    Refuse(given, "debug_mode", "waybill has no such mode, so leave it out");
  }
  const ReplayConfig defaults;
  return {
      .enable_routing_replay = Flag(given, "enable_routing_replay", defaults.enable_routing_replay),
      .routing_store_type = ParseStoreType(given),
      .local_store_dir = Text(given, "local_store_dir", defaults.local_store_dir),
      .only_last_turn = Flag(given, "only_last_turn", defaults.only_last_turn),
      .use_fused_put = Flag(given, "use_fused_put", defaults.use_fused_put),
      .pad_to_max_len = Flag(given, "pad_to_max_len", defaults.pad_to_max_len),
      .routing_dtype = ParseDtype(given),
  };
}

}  // namespace waybill
