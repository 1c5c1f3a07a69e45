#include "replay/rdma_store.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/sidecar.h"
#include "replay/layout.h"

namespace waybill {
namespace {

using Json = nlohmann::json;

// Beyond p2pstore's own time limits, since killing the sidecar loses every trace that it holds.
constexpr std::chrono::minutes kPatience{15};

class RdmaStore final : public Store {
 public:
  RdmaStore(const ReplayConfig& config, const RoutingShape& shape)
      : layout_(config, shape),
        opening_({{"call", "open"},
                  {"server", config.rdma_store_server},
                  {"layers", shape.moe_layers.size()},
                  {"fused", layout_.fused()}}),
        sidecar_(Start()) {}

  size_t max_batch() const override { return 16; }

  // The sidecar pads and widens the ids, so that only the real ones cross the socket.
  void Put(std::span<const Rollout> rollouts) override {
    Json request = {{"call", "put"}};
    std::string ids;
    for (const Rollout& rollout : rollouts) {
      request["traces"].push_back(
          {{"key", StoreKey(rollout.id, rollout.choice)}, {"record", layout_.Metadata(rollout)}});
      AppendIds(rollout.trace, ids);
    }
    Call(request, ids);
  }

  void Erase(std::span<const std::string> keys) override {
    Call({{"call", "erase"}, {"keys", keys}}, {});
  }

 private:
  std::unique_ptr<Sidecar> Start() const {
    auto sidecar =
        std::make_unique<Sidecar>("waybill.sidecar.p2p_store", [](const std::string& how) {
          spdlog::error("the p2pstore sidecar {}, and any traces that it held are lost", how);
        });
    sidecar->Call(opening_, {}, kPatience);
    return sidecar;
  }

  void Call(const Json& request, std::string_view payload) {
    const std::scoped_lock lock(mutex_);
    if (!sidecar_->alive()) sidecar_ = Start();
    sidecar_->Call(request, {&payload, 1}, kPatience);
  }

  const StoreLayout layout_;
  const Json opening_;
  std::mutex mutex_;
  std::unique_ptr<Sidecar> sidecar_;
};

}  // namespace

std::unique_ptr<Store> OpenRdmaStore(const ReplayConfig& config, const RoutingShape& shape) {
  try {
    return std::make_unique<RdmaStore>(config, shape);
  } catch (const Error& error) {
    throw ConfigError(
        fmt::format("--routing-replay-config: the rdma store cannot start: {}", error.what()));
  }
}

}  // namespace waybill
