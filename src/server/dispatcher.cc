#include "server/dispatcher.h"

#include <fmt/format.h>

#include <exception>

#include "server/failure.h"

namespace waybill {
namespace {

constexpr int kWorkers = 4;
// A pause that waits holds its worker, and retries of it must leave one for the resume.
constexpr int kMostControlWorkers = 32;
constexpr size_t kMaxBacklog = 65536;

const Route* FindRoute(const HttpRequest& request, bool monitoring_only, bool any_method) {
  const std::string_view method = request.method;
  for (const Route& route : Routes()) {
    if (route.path != request.path) continue;
    if (monitoring_only && route.kind != RouteKind::kMonitoring) continue;
    if (any_method || route.method == (method == "HEAD" ? "GET" : method)) return &route;
  }
  return nullptr;
}

Failure NoRoute(const HttpRequest& request, bool monitoring_only) {
  if (const Route* route = FindRoute(request, monitoring_only, /*any_method=*/true)) {
    return {405,
            fmt::format("{} takes {}, not {:.16}", route->path, route->method, request.method)};
  }
  std::string message = fmt::format("there is no route {:.200}; this port has", request.path);
  for (const Route& route : Routes()) {
    if (route.kind == RouteKind::kMonitoring ||
        (route.kind == RouteKind::kApi && !monitoring_only)) {
      message.append(" ").append(route.path);
    }
  }
  return {404, monitoring_only ? message : message + " and the control routes of docs/http.md"};
}

}  // namespace

HttpService Dispatcher::Service(bool monitoring_only) {
  return {
      .handle =
          [this, monitoring_only](HttpRequest request, std::shared_ptr<Responder> responder) {
            Dispatch({std::move(request), std::move(responder), Generation::Clock::now()},
                     monitoring_only);
          },
      .refuse = [](int status,
                   const std::string& message) { return Failure{status, message}.ToResponse(); }};
}

void Dispatcher::Open(Backend& backend) {
  backend_ = &backend;
  workers_.Start(kWorkers);
  control_workers_.Start(1, kMostControlWorkers);
}

void Dispatcher::Close() {
  closed_ = true;
  if (Backend* backend = backend_) backend->closing.request_stop();
  for (WorkerPool* workers : {&workers_, &control_workers_}) {
    if (!backend_) workers->Start(1);  // To answer those that waited for a model that did not load.
    workers->Join();
  }
}

void Dispatcher::Dispatch(Call call, bool monitoring_only) {
  const auto refuse = [&call](const Failure& failure) {
    call.responder->Send(failure.ToResponse());
  };
  const Route* route = FindRoute(call.request, monitoring_only, /*any_method=*/false);
  if (route && route->kind == RouteKind::kMonitoring) return Run(*route, call);
  const RouteKind kind = route ? route->kind : RouteKind::kApi;
  if (const auto failure = CheckAccess(call.request, kind)) return refuse(*failure);
  if (!route) return refuse(NoRoute(call.request, monitoring_only));
  if (closed_) return refuse(ShuttingDown());
  if (kind == RouteKind::kApi && call.request.surplus) {
    return refuse({429, std::string(kNoConnectionLeft)});
  }
  WorkerPool& workers = kind == RouteKind::kControl ? control_workers_ : workers_;
  if (workers.backlog() >= kMaxBacklog) {
    return refuse({429, fmt::format("{} requests are waiting; try again later", kMaxBacklog)});
  }
  workers.Post([this, route, call = std::move(call)] { Run(*route, call); });
}

std::optional<Failure> Dispatcher::CheckAccess(const HttpRequest& request, RouteKind kind) const {
  if (kind == RouteKind::kControl) return access_.CheckControl(request);
  if (kind == RouteKind::kInfo && !access_.CheckControl(request)) return std::nullopt;
  return access_.CheckKey(request);
}

void Dispatcher::Run(const Route& route, const Call& call) {
  if (closed_) return call.responder->Send(ShuttingDown().ToResponse());
  if (!backend_) return call.responder->Send(Failure{503, "the model is loading"}.ToResponse());
  try {
    route.handle(*backend_, call);
  } catch (const std::exception&) {
    call.responder->Send(CurrentFailure().ToResponse());
  }
}

}  // namespace waybill
