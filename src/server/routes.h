// What the server offers once its model is loaded. A dialect adds rows to the table in routes.cc.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string_view>
#include <utility>

#include "engine/engine.h"
#include "server/generation/generator.h"
#include "server/http/message.h"
#include "server/json/unknown_fields.h"
#include "server/metrics.h"
#include "server/served_model.h"
#include "server/server.h"

namespace waybill {

// The loaded model, and all that works on it.
struct Backend {
  Backend(const ServerOptions& options, std::unique_ptr<Engine> loaded,
          std::optional<ChatTemplate> chat_template)
      : engine(std::move(loaded)),
        model(options, engine->info(), std::move(chat_template)),
        metrics(model.name()),
        generator(*engine, model, metrics, MakeTraceWriter(options.replay, engine->info())) {}

  std::unique_ptr<Engine> engine;
  ServedModel model;
  Metrics metrics;
  Generator generator;
  UnknownFields unknown_fields;
  std::atomic<bool> has_broadcaster = false;  // Whether prime-rl's updates come by NCCL.
  std::stop_source closing;                   // Ends the waits of control calls.
};

struct Call {
  HttpRequest request;
  std::shared_ptr<Responder> responder;
  Generation::Clock::time_point arrival;
};

enum class RouteKind {
  // Needs no key and never waits: it runs on the I/O thread, and gets a 503 while loading.
  kMonitoring,
  // Runs on a worker, once the model is loaded.
  kApi,
  // Likewise, but whoever may call a control route needs no key.
  kInfo,
  // Guarded by Access::CheckControl(). It has workers of its own, since it waits for the engine.
  kControl,
};

struct Route {
  std::string_view method;
  std::string_view path;
  RouteKind kind;
  // Answers the call, now or later, or throws what CurrentFailure() understands.
  void (*handle)(Backend& backend, const Call& call);
};

std::span<const Route> Routes();

}  // namespace waybill
