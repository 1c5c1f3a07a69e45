#include "server/server.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <latch>
#include <memory>
#include <thread>
#include <utility>

#include "replay/store.h"
#include "server/dispatcher.h"
#include "server/http/http_server.h"
#include "server/router.h"
#include "server/routes.h"

namespace waybill {
namespace {

// For clients to take their last replies.
constexpr std::chrono::seconds kGrace(5);

void CheckTraceForms(const ServerOptions& options) {
  if (options.replay.responds() && options.return_routed_experts &&
      options.routed_experts_format != TraceEncoding::kSglang) {
    throw ConfigError(
        "this --routed-experts-format and the \"response\" store of --routing-replay-config would "
        "both fill each reply's routed_experts; leave one out");
  }
}

// Owns the parts, and stops them in order however serving ends.
class Server {
 public:
  explicit Server(const ServerOptions& options)
      : options_(options), http_(options.max_body_bytes), dispatcher_(options) {}

  ~Server() {
    dispatcher_.Close();
    if (backend_) backend_->generator.Drain();
    http_.Stop(kGrace);
  }

  void Listen() {
    url_ = http_.Listen(options_.host, options_.port, "--port",
                        dispatcher_.Service(/*monitoring_only=*/false));
    if (options_.metrics_port && (options_.port == 0 || options_.metrics_port != options_.port)) {
      spdlog::info("metrics are also at {}/metrics",
                   http_.Listen(options_.host, *options_.metrics_port, "--metrics-port",
                                dispatcher_.Service(/*monitoring_only=*/true)));
    }
    spdlog::info("listening on {}", url_);
    options_.port = std::stoi(url_.substr(url_.rfind(':') + 1));
  }

  void Load(EngineOptions engine_options, const std::optional<Hosting>& hosting) {
    engine_options.record_routes |= options_.needs_routes();
    engine_options.record_positions = options_.needs_positions();
    if (options_.needs_positions()) spdlog::warn("debug_mode: traces hold positions, not experts");
    // First, so that a bad store or template does not wait for the weights.
    ProbeStore(options_.replay);
    auto chat_template = ChatTemplate::Load(engine_options.model, options_.chat_template);
    backend_ = std::make_unique<Backend>(
        options_, hosting ? hosting->make_engine(engine_options) : MakeEngine(engine_options),
        std::move(chat_template));
  }

  void Run(const std::optional<Hosting>& hosting) {
    if (!hosting) http_.OnStopSignal([this] { signalled_.count_down(); });
    dispatcher_.Open(*backend_);
    spdlog::info("ready to serve {:?}", backend_->model.name());
    if (!options_.router_url.empty()) registration_ = RegisterWithRouter(options_, url_);
    hosting ? hosting->wait_for_end() : signalled_.wait();
    spdlog::info("shutting down");
  }

 private:
  ServerOptions options_;  // With the port that it got.
  std::string url_;
  std::latch signalled_{1};
  HttpServer http_;  // Before whatever holds its responders.
  std::unique_ptr<Backend> backend_;
  Dispatcher dispatcher_;
  std::jthread registration_;
};

}  // namespace

void Serve(const ServerOptions& options, EngineOptions engine_options,
           const std::optional<Hosting>& hosting) {
  CheckTraceForms(options);
  Server server(options);
  server.Listen();
  server.Load(std::move(engine_options), hosting);
  server.Run(hosting);
}

}  // namespace waybill
