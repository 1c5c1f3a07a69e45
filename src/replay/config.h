#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "replay/redis_url.h"

namespace waybill {

enum class StoreType {
  kLocal,
  kRedis,
  kRdma,
  kResponse,  // The trace goes into the reply, and nothing is kept.
};

enum class RoutingDtype {
  kInt32,
  kAuto,  // uint8 if the routed and shared experts number under 255, else uint16.
};

// The value of --routing-replay-config. The first keys and their defaults are FastDeploy's.
struct ReplayConfig {
  bool enable_routing_replay = false;
  StoreType routing_store_type = StoreType::kLocal;
  std::filesystem::path local_store_dir = "./routing_replay_output";
  std::string rdma_store_server;  // May hold a password.
  bool only_last_turn = false;
  bool use_fused_put = false;
  bool debug_mode = false;  // Asks the engine for positions in place of experts.

  // Our own.
  bool pad_to_max_len = true;
  RoutingDtype routing_dtype = RoutingDtype::kInt32;
  RedisUrl redis_url;
  int ttl_seconds = 0;     // In Redis. 0 keeps a trace for ever.
  int retry_seconds = 10;  // A put that fails is repeated until its trace is this old.
  size_t max_queued_bytes = size_t{1} << 30;

  // Whether traces go to a Store, and whether they go into replies in FastDeploy's form.
  bool stores() const { return enable_routing_replay && !responds(); }
  bool responds() const {
    return enable_routing_replay && routing_store_type == StoreType::kResponse;
  }
};

// Throws ConfigError, which never quotes an address, since that may hold a password. As in
// FastDeploy, unknown keys and the value "None" are ignored.
ReplayConfig ParseReplayConfig(std::string_view json);

// What a store must know of the served model.
struct RoutingShape {
  int layers = 0;               // All of them, dense or not.
  std::vector<int> moe_layers;  // The number of each MoE layer among all layers.
  int experts = 0;              // Routed ones.
  int shared_experts = 0;
  int top_k = 0;
  int max_model_len = 0;   // The rows of a padded trace.
  bool positions = false;  // Each id is its token's position, modulo 2^16, and no expert.
};

}  // namespace waybill
