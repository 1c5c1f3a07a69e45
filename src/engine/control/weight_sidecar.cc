#include "engine/control/weight_sidecar.h"

#include <exception>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/errors.h"
#include "engine/batch_json.h"
#include "engine/control/together.h"

namespace waybill::control {
namespace {

constexpr const char* kModule = "waybill.sidecar.weights";
constexpr std::chrono::minutes kPatience(30);  // That of torch's own process groups.
constexpr const char* kBusy =
    "the server is still joining a process group; let the trainer join it too, and try again";

}  // namespace

Sidecar& WeightSidecar::StartCall() {
  const std::lock_guard lock(mutex_);
  if (closed_) Refuse("the engine is shutting down");
  if (!process_ || !process_->alive()) process_ = std::make_unique<Sidecar>(kModule);
  calling_ = true;
  return *process_;
}

WeightSidecar::Reply WeightSidecar::Call(const SidecarCall& call) {
  try {
    const std::string_view body = call.body;
    Reply reply;
    const nlohmann::json fields = StartCall().Call(
        {{"call", call.call}, {"rank", rank_}, {"ranks", ranks_}, {"device", device_}}, {&body, 1},
        kPatience, reply.payload);
    calling_ = false;
    if (fields.contains("tensors")) reply.batch = fields.dump();
    return reply;
  } catch (const std::exception& error) {
    calling_ = false;
    Refuse(error.what());
  }
}

void WeightSidecar::Connect(SidecarCall call, std::function<void(std::string)> done) {
  if (connecting_.exchange(true)) return done(kBusy);
  connection_ = std::jthread([this, call = std::move(call), done = std::move(done)] {
    std::string failure;
    try {
      Call(call);
    } catch (const RequestError& error) {
      failure = error.what();
    }
    connecting_ = false;
    done(std::move(failure));
  });
}

void WeightSidecar::Receive(const SidecarCall& call,
                            const std::function<void(const TensorBatch&)>& take) {
  if (connecting_) Refuse(kBusy);
  std::exception_ptr failure;
  for (Reply reply = Call(call); !reply.batch.empty(); reply = Call({.call = "next"})) {
    try {
      if (!failure) take(ReadTensorBatch(reply.batch, std::move(reply.payload)));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void WeightSidecar::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  if (calling_) process_->Kill();
}

}  // namespace waybill::control
