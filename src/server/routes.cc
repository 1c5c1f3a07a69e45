#include "server/routes.h"

#include <array>
#include <vector>

#include "server/control/routes.h"
#include "server/openai/replies.h"
#include "server/openai/requests.h"
#include "server/sglang/generate.h"
#include "server/vllm/generate.h"

namespace waybill {
namespace {

void Health(Backend& backend, const Call& call) {
  if (const auto fault = backend.engine->Fault()) throw EngineFailedError(*fault);
  call.responder->Send({.body = R"({"status":"ok"})"});
}

void ReportMetrics(Backend& backend, const Call& call) {
  call.responder->Send(
      {.body = backend.metrics.Render(*backend.engine, backend.generator.trace_counters()),
       .content_type = Metrics::kContentType});
}

void Models(Backend& backend, const Call& call) {
  call.responder->Send({.body = ListModels(backend.model)});
}

template <auto kReadRequest>
void Generate(Backend& backend, const Call& call) {
  backend.generator.Start(kReadRequest(call.request.body, backend.model, backend.unknown_fields),
                          call.responder, call.arrival);
}

constexpr std::array kRoutes = {
    Route{"GET", "/health", RouteKind::kMonitoring, Health},
    Route{"GET", "/health_generate", RouteKind::kMonitoring, Health},
    Route{"GET", "/liveness", RouteKind::kMonitoring, Health},
    Route{"GET", "/metrics", RouteKind::kMonitoring, ReportMetrics},
    Route{"GET", "/v1/models", RouteKind::kApi, Models},
    Route{"POST", "/v1/chat/completions", RouteKind::kApi, Generate<ReadChatRequest>},
    Route{"POST", "/v1/completions", RouteKind::kApi, Generate<ReadCompletionRequest>},
    Route{"POST", "/generate", RouteKind::kApi, Generate<ReadSglangRequest>},
    Route{"POST", "/inference/v1/generate", RouteKind::kApi, Generate<ReadVllmRequest>},
};

}  // namespace

std::span<const Route> Routes() {
  static const std::vector<Route> kAll = [] {
    std::vector<Route> all(kRoutes.begin(), kRoutes.end());
    for (const auto table : {InfoRoutes(), WeightRoutes(), SglangControlRoutes(),
                             VllmControlRoutes(), FastDeployControlRoutes()}) {
      all.insert(all.end(), table.begin(), table.end());
    }
    return all;
  }();
  return kAll;
}

}  // namespace waybill
