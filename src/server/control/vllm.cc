#include <algorithm>
#include <array>
#include <filesystem>

#include "server/control/control_call.h"
#include "server/control/routes.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;
using control::Outcome;

void Answer(const Call& call, std::string_view status, const Outcome& outcome) {
  JsonWriter json;
  WriteOutcome(json.BeginObject().Key("status").String(status), outcome);
  call.responder->Send({.body = json.EndObject().Take()});
}

template <ControlAction kAction>
void WithOk(Backend& backend, const Call& call) {
  ControlCall control(backend, call);
  Answer(call, "ok", kAction(control));
}

// `clear_cache` is not read: an update flushes the cache, and without one its pages are right.
void Pause(Backend& backend, const Call& call) {
  ControlCall control(backend, call);
  Answer(call, "paused", control.Give(control::Pause{control.PauseMode()}));
}

void Resume(Backend& backend, const Call& call) {
  Answer(call, "resumed", ControlCall(backend, call).Give(control::Resume()));
}

Outcome InitBroadcaster(ControlCall& call) {
  call.Give(control::Connect{{"init_broadcaster", call.JsonText()}});
  call.backend().has_broadcaster = true;
  return {};
}

bool NamesSafetensors(ControlCall& call) {
  try {
    return std::ranges::any_of(
        fs::directory_iterator(call.Folder("weight_dir")),
        [](const fs::path& file) { return file.extension() == ".safetensors"; });
  } catch (const RequestError&) {
    return false;
  } catch (const fs::filesystem_error&) {
    return false;
  }
}

// prime-rl never leaves its group, and names a folder in either mode. Before a broadcast that holds
// only markers, and may be on another host.
Outcome UpdateWeights(ControlCall& call) {
  if (!call.backend().has_broadcaster || NamesSafetensors(call)) {
    return call.Give(control::Load{call.Folder("weight_dir")});
  }
  return call.Give(
      control::Receive{.sidecar = {"from_broadcaster", call.JsonText()}, .whole = true});
}

constexpr RouteKind kControl = RouteKind::kControl;
constexpr std::array kRoutes = {
    Route{"POST", "/pause", kControl, Pause},
    Route{"POST", "/resume", kControl, Resume},
    Route{"POST", "/sleep", kControl, WithOk<ReleaseTagged>},
    Route{"POST", "/wake_up", kControl, WithOk<RestoreTagged>},
    Route{"POST", "/reset_prefix_cache", kControl, WithOk<Just<control::Flush>>},
    Route{"POST", "/init_broadcaster", kControl, WithOk<InitBroadcaster>},
    Route{"POST", "/update_weights", kControl, WithOk<UpdateWeights>},
};

}  // namespace

std::span<const Route> VllmControlRoutes() { return kRoutes; }

}  // namespace waybill
