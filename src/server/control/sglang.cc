#include <array>

#include "server/control/control_call.h"
#include "server/control/routes.h"

namespace waybill {
namespace {

using control::Outcome;

Outcome AbortRequest(ControlCall& call) {
  if (call["abort_all"].Bool().value_or(false)) return call.Give(control::AbortAll());
  call.Abort({call["rid"]});
  return {};
}

Outcome Pause(ControlCall& call) { return call.Give(control::Pause{call.PauseMode()}); }

Outcome Flush(ControlCall& call) { return call.Give(control::Flush{.refuse_if_busy = true}); }

Outcome GiveUpdate(ControlCall& call, const control::Command& update) {
  if (call["abort_all_requests"].Bool().value_or(false)) call.Give(control::AbortAll());
  return call.Give(update);
}

Outcome FromDisk(ControlCall& call) {
  return GiveUpdate(call, control::Load{call.Folder("model_path"), call.Version("weight_version")});
}

Outcome FromSidecar(ControlCall& call, const char* name) {
  return GiveUpdate(call,
                    control::Receive{{name, call.JsonText()}, call.Version("weight_version")});
}

Outcome FromDistributed(ControlCall& call) { return FromSidecar(call, "from_distributed"); }
Outcome FromTensor(ControlCall& call) { return FromSidecar(call, "from_tensor"); }

Outcome InitGroup(ControlCall& call) {
  return call.Give(control::Connect{{"init_group", call.JsonText()}});
}

Outcome DestroyGroup(ControlCall& call) {
  return call.Give(control::Connect{{"destroy_group", call.JsonText()}});
}

Outcome SetVersion(ControlCall& call) {
  const std::optional<std::string> version = call.Version("new_version");
  if (!version) call["new_version"].Refuse("must be a string or an integer");
  return GiveUpdate(call, control::SetVersion{*version});
}

// Weights are quantized as they arrive.
Outcome PostProcess(ControlCall& /*call*/) { return {}; }

Outcome CheckWeights(ControlCall& /*call*/) {
  throw RequestError("", "/weights_checker is not supported; compare the checksums of updates");
}

Outcome PullWeights(ControlCall& /*call*/) {
  throw RequestError("", "deltas are not supported; use /update_weights_from_disk or a broadcast");
}

template <ControlAction kAction>
void WithStatus(Backend& backend, const Call& call) {
  ControlCall control(backend, call);
  JsonWriter json;
  json.BeginObject().Key("status").String("ok").Key("message").String("");
  WriteOutcome(json, kAction(control));
  call.responder->Send({.body = json.EndObject().Take()});
}

template <ControlAction kAction>
void WithNull(Backend& backend, const Call& call) {
  ControlCall control(backend, call);
  kAction(control);
  call.responder->Send({.body = "null"});
}

constexpr RouteKind kControl = RouteKind::kControl;
constexpr std::array kRoutes = {
    Route{"POST", "/abort_request", kControl, WithSuccess<AbortRequest>},
    Route{"POST", "/pause_generation", kControl, WithStatus<Pause>},
    Route{"POST", "/continue_generation", kControl, WithStatus<Just<control::Resume>>},
    Route{"GET", "/flush_cache", kControl, WithSuccess<Flush>},
    Route{"POST", "/flush_cache", kControl, WithSuccess<Flush>},
    Route{"POST", "/release_memory_occupation", kControl, WithNull<ReleaseTagged>},
    Route{"POST", "/resume_memory_occupation", kControl, WithNull<RestoreTagged>},
    Route{"POST", "/update_weights_from_disk", kControl, WithSuccess<FromDisk>},
    Route{"POST", "/init_weights_update_group", kControl, WithSuccess<InitGroup>},
    Route{"POST", "/destroy_weights_update_group", kControl, WithSuccess<DestroyGroup>},
    Route{"POST", "/update_weights_from_distributed", kControl, WithSuccess<FromDistributed>},
    Route{"POST", "/update_weights_from_tensor", kControl, WithSuccess<FromTensor>},
    Route{"POST", "/begin_weight_update", kControl, WithSuccess<Just<control::Begin>>},
    Route{"POST", "/end_weight_update", kControl, WithSuccess<Just<control::Commit>>},
    Route{"POST", "/update_weight_version", kControl, WithSuccess<SetVersion>},
    Route{"POST", "/post_process_weights", kControl, WithSuccess<PostProcess>},
    Route{"POST", "/weights_checker", kControl, WithSuccess<CheckWeights>},
    Route{"POST", "/pull_weights", kControl, WithSuccess<PullWeights>},
};

}  // namespace

std::span<const Route> SglangControlRoutes() { return kRoutes; }

}  // namespace waybill
