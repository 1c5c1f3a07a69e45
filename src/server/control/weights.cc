#include <array>

#include "engine/batch_json.h"
#include "server/control/control_call.h"
#include "server/control/routes.h"

namespace waybill {
namespace {

control::Outcome Put(ControlCall& call) {
  control::Put put;
  try {
    put.batch = ReadTensorBatch(call.JsonText());
  } catch (const RequestError&) {
    call.Give(control::Cancel());  // The rest must not go live without these tensors.
    throw;
  }
  return call.Give(std::move(put));
}

control::Outcome Upload(ControlCall& call) {
  const bool more = call.Query("more") == std::vector<std::string>{"true"};
  return call.Give(control::Upload{call.body(), more});
}

control::Outcome Commit(ControlCall& call) {
  return call.Give(control::Commit{call.Version("weight_version")});
}

constexpr std::array kRoutes = {
    Route{"POST", "/weights/begin", RouteKind::kControl, WithSuccess<Just<control::Begin>>},
    Route{"POST", "/weights/put", RouteKind::kControl, WithSuccess<Put>},
    Route{"POST", "/weights/upload", RouteKind::kControl, WithSuccess<Upload>},
    Route{"POST", "/weights/commit", RouteKind::kControl, WithSuccess<Commit>},
    Route{"POST", "/weights/cancel", RouteKind::kControl, WithSuccess<Just<control::Cancel>>},
};

}  // namespace

std::span<const Route> WeightRoutes() { return kRoutes; }

}  // namespace waybill
