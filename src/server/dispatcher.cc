#include "server/dispatcher.h"

#include <fmt/format.h>
#include <strings.h>

#include <exception>

#include "server/failure.h"

namespace waybill {
namespace {

constexpr int kWorkers = 4;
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
    if (monitoring_only && route.kind != RouteKind::kMonitoring) continue;
    message.append(" ").append(route.path);
  }
  return {404, message};
}

// Takes a time that does not tell where they differ.
bool EqualsSecret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ secret[i % secret.size()];
  return difference == 0;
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
}

void Dispatcher::Close() {
  closed_ = true;
  if (!backend_) workers_.Start(1);  // To answer those that waited for a model that did not load.
  workers_.Join();
}

void Dispatcher::Dispatch(Call call, bool monitoring_only) {
  const auto refuse = [&call](const Failure& failure) {
    call.responder->Send(failure.ToResponse());
  };
  const Route* route = FindRoute(call.request, monitoring_only, /*any_method=*/false);
  if (route && route->kind == RouteKind::kMonitoring) return Run(*route, call);
  if (!HasKey(call.request)) {
    return refuse({401, "send the server's --api-key in the header \"Authorization: Bearer KEY\""});
  }
  if (!route) return refuse(NoRoute(call.request, monitoring_only));
  if (closed_) return refuse(ShuttingDown());
  if (workers_.backlog() >= kMaxBacklog) {
    return refuse({429, fmt::format("{} requests are waiting; try again later", kMaxBacklog)});
  }
  workers_.Post([this, route, call = std::move(call)] { Run(*route, call); });
}

bool Dispatcher::HasKey(const HttpRequest& request) const {
  if (api_key_.empty()) return true;
  constexpr std::string_view kScheme = "Bearer ";
  const auto header = request.headers.find("authorization");
  return header != request.headers.end() &&
         strncasecmp(header->second.c_str(), kScheme.data(), kScheme.size()) == 0 &&
         EqualsSecret(std::string_view(header->second).substr(kScheme.size()), api_key_);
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
