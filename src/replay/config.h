#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace waybill {

enum class StoreType {
  kLocal,
  kResponse,  // The trace goes into the reply, and nothing is kept.
};

enum class RoutingDtype {
  kInt32,
  kAuto,  // uint8 if the routed and shared experts number under 255, else uint16.
};

// The value of --routing-replay-config. Keys and defaults are FastDeploy's, but for the last two.
struct ReplayConfig {
  bool enable_routing_replay = false;
  StoreType routing_store_type = StoreType::kLocal;
  std::filesystem::path local_store_dir = "./routing_replay_output";
  bool only_last_turn = false;
  bool use_fused_put = false;
  bool pad_to_max_len = true;
  RoutingDtype routing_dtype = RoutingDtype::kInt32;

  // Whether traces go to a Store, and whether they go into replies in FastDeploy's form.
  bool stores() const { return enable_routing_replay && !responds(); }
  bool responds() const {
    return enable_routing_replay && routing_store_type == StoreType::kResponse;
  }
};

// Throws ConfigError. As in FastDeploy, unknown keys and the value "None" are ignored.
ReplayConfig ParseReplayConfig(std::string_view json);

// What a store must know of the served model.
struct RoutingShape {
  int layers = 0;               // All of them, dense or not.
  std::vector<int> moe_layers;  // The number of each MoE layer among all layers.
  int experts = 0;              // Routed ones.
  int shared_experts = 0;
  int top_k = 0;
  int max_model_len = 0;  // The rows of a padded trace.
};

}  // namespace waybill
