#include <array>
#include <exception>

#include "server/control/control_call.h"
#include "server/control/routes.h"
#include "server/failure.h"
#include "server/request_fields.h"

namespace waybill {
namespace {

using control::Outcome;

constexpr size_t kMaxAbortedIds = 65536;

Outcome Sleep(ControlCall& call) {
  const control::Memory memory = call.Tags();
  call.Give(control::Pause());
  return call.Give(control::Release{memory});
}

Outcome WakeUp(ControlCall& call) {
  RestoreTagged(call);
  return call.Give(control::Resume());
}

Outcome Reload(ControlCall& call) {
  return call.Give(
      control::Load{call.backend().model.info().options.model, call.Version("version")});
}

Outcome UpdateWeights(ControlCall& call) {
  if (!call.backend().engine->state().paused) {
    throw RequestError("", "/v1/update_weights needs a pause; call /v1/pause first");
  }
  return Reload(call);
}

// The cache comes back last, which leaves room to stage the update. It wakes whatever happens.
Outcome ReloadAndWake(ControlCall& call) {
  call.Give(control::Restore{{.weights = true}});
  Outcome outcome;
  try {
    outcome = Reload(call);
  } catch (const RequestError&) {
    WakeUp(call);
    throw;
  }
  WakeUp(call);
  return outcome;
}

Outcome AbortRequests(ControlCall& call) {
  if (call["abort_all"].Bool().value_or(false)) return call.Give(control::AbortAll());
  const JsonField ids = call["req_ids"];
  if (ids.IsBlank()) ids.Refuse("must list some requests, unless abort_all is true");
  call.Abort(ids.Items(kMaxAbortedIds));
  return {};
}

Outcome Nothing(ControlCall& /*call*/) { return {}; }

void AnswerWithResult(Backend& backend, const Call& call, ControlAction action) {
  JsonWriter json;
  json.BeginObject().Key("request_id").String(RandomId("control"));
  try {
    ControlCall control(backend, call);
    const Outcome outcome = action(control);
    json.Key("status").String("success").Key("error_message").Null().Key("result").BeginObject();
    WriteOutcome(json.Key("is_paused").Bool(backend.engine->state().paused), outcome);
    if (outcome) json.Key("version").String(outcome->weights.version);
    call.responder->Send({.body = json.EndObject().EndObject().Take()});
  } catch (const Error&) {
    const Failure failure = CurrentFailure();
    json.Key("status").String("error").Key("error_message").String(failure.message);
    call.responder->Send({failure.status, json.Key("result").Null().EndObject().Take()});
  }
}

template <ControlAction kAction>
void WithResult(Backend& backend, const Call& call) {
  AnswerWithResult(backend, call, kAction);
}

template <ControlAction kAction>
void WithMessage(Backend& backend, const Call& call) {
  ControlCall control(backend, call);
  JsonWriter json;
  WriteOutcome(json.BeginObject().Key("msg").String("ok"), kAction(control));
  call.responder->Send({.body = json.EndObject().Take()});
}

constexpr RouteKind kControl = RouteKind::kControl;
constexpr std::array kRoutes = {
    Route{"POST", "/v1/pause", kControl, WithResult<Just<control::Pause>>},
    Route{"POST", "/v1/resume", kControl, WithResult<Just<control::Resume>>},
    Route{"GET", "/v1/is_paused", RouteKind::kInfo, WithResult<Nothing>},
    Route{"POST", "/v1/sleep", kControl, WithResult<Sleep>},
    Route{"POST", "/v1/wakeup", kControl, WithResult<WakeUp>},
    Route{"POST", "/v1/update_weights", kControl, WithResult<UpdateWeights>},
    Route{"POST", "/v1/abort_requests", kControl, WithResult<AbortRequests>},
    Route{"GET", "/clear_load_weight", kControl, WithMessage<Sleep>},
    Route{"GET", "/update_model_weight", kControl, WithMessage<ReloadAndWake>},
};

}  // namespace

std::span<const Route> FastDeployControlRoutes() { return kRoutes; }

}  // namespace waybill
