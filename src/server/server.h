#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/sampling.h"
#include "engine/options.h"
#include "replay/config.h"
#include "replay/encoding.h"
#include "text/reply/syntax.h"

namespace waybill {

class Engine;

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;                  // 0 picks a free one.
  std::optional<int> metrics_port;  // A second port, for /metrics and /health alone.
  std::string api_key;              // If set, every other route demands it.
  uint64_t max_body_bytes = uint64_t{512} << 20;
  uint64_t max_reply_scores = 1 << 26;  // As ReplyBudget counts them.

  // Control routes are open to this host, to these networks, and to whoever has this key.
  std::vector<std::string> control_allow;
  std::string admin_api_key;
  std::filesystem::path weights_root;  // If set, updates from disk must lie within it.
  std::string router_url;              // Of a router to register with.
  bool memory_saver = false;           // Only reported, because slime compares it with its own.

  std::string served_model_name;                    // If empty, the model's folder.
  std::string chat_template;                        // As ChatTemplate::Load() takes it.
  std::optional<CallSyntax> tool_call_parser;       // If empty, the chat template's.
  std::optional<ReasoningSyntax> reasoning_parser;  // Likewise.
  LogprobMode logprobs_mode = LogprobMode::kRaw;
  bool sampling_mask = false;  // Choices hold their kept sets, and kProcessed log-probabilities.

  // Either of these two turns EngineOptions::record_routes on.
  ReplayConfig replay;
  bool return_routed_experts = false;
  TraceEncoding routed_experts_format = TraceEncoding::kSglang;  // On the OpenAI routes.

  bool needs_routes() const { return replay.enable_routing_replay || return_routed_experts; }
  bool needs_positions() const { return replay.enable_routing_replay && replay.debug_mode; }
};

// For a server that is a rank of a group.
struct Hosting {
  std::function<std::unique_ptr<Engine>(const EngineOptions&)> make_engine;  // For MakeEngine().
  std::function<void()> wait_for_end;  // In place of waiting for a signal.
};

// Binds the ports, logs "listening on http://HOST:PORT", loads the model while requests wait, and
// serves until SIGINT or SIGTERM. It then aborts the open requests, answers them, and returns once
// their traces are stored. Throws ConfigError or FileError, and only before it is ready.
void Serve(const ServerOptions& options, EngineOptions engine_options,
           const std::optional<Hosting>& hosting = std::nullopt);

}  // namespace waybill
