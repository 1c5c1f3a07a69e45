// An engine works on token ids: text and stores belong to its callers.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "base/errors.h"
#include "device/blocks.h"
#include "engine/commands.h"
#include "engine/options.h"
#include "scheduler/request.h"

namespace waybill {

class Tokenizer;

// Too many requests are waiting. The server answers 429.
class QueueFullError : public Error {
 public:
  using Error::Error;
};

// The engine has failed and serves no more. The server answers 503.
class EngineFailedError : public Error {
 public:
  using Error::Error;
};

// What never changes while an engine lives.
struct EngineInfo {
  EngineOptions options;
  std::string model_type;
  std::string device;
  bool on_gpu = false;
  int rank = 0;
  DecoderShape shape;           // A row of a trace is [shape.moe_layers][shape.top_k].
  std::vector<int> moe_layers;  // The index, among all layers, of each MoE layer.
  int shared_experts = 0;
  std::vector<TokenId> eos_tokens;
  SamplingParams sampling_defaults;            // From generation_config.json; for callers to apply.
  std::shared_ptr<const Tokenizer> tokenizer;  // Null if the folder has none.

  // The limits in force. In front of many ranks, those on sequences and the pool are totals.
  int max_model_len = 0;  // Of a prompt and its output together.
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int64_t max_total_tokens = 0;
};

struct EngineStats {
  // Now.
  int running = 0;         // Choices that hold pages.
  int waiting = 0;         // All other open choices.
  double cache_usage = 0;  // The share of pages that are held, from 0 to 1.

  // Since the start.
  int64_t prompt_tokens = 0;  // Counted once for a request, cached ones included.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  DraftCounts drafts;
  int64_t steps = 0;
  int64_t rows = 0;
  double step_seconds = 0;                 // Planning, running, committing and delivering.
  double device_seconds = 0;               // The running alone.
  std::array<int64_t, 2> sent_bytes = {};  // To other ranks, in each stage of the exchange.
  // Of those steps, the ones in which every sequence had one row, and its drafts.
  int64_t decode_steps = 0;
  int64_t decode_rows = 0;
  double decode_seconds = 0;

  int last_step_rows = 0;
  double last_step_seconds = 0;
};

// Called on the step thread, for one update at a time and perhaps before Submit() returns. It must
// only hand the update on, without blocking or throwing. It may call Submit() and Abort(). Each
// request has its own copy.
using UpdateSink = std::function<void(Update)>;

// Every method is thread-safe, and all but Control() return without waiting for a step. Destruction
// ends the open requests with kAbort.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual const EngineInfo& info() const = 0;

  // Takes all the requests at one instant, with consecutive ids, and every choice then gets its
  // last update whatever happens. Or takes none, and throws RequestError, QueueFullError or
  // EngineFailedError.
  virtual std::vector<RequestId> SubmitAll(std::vector<Request> requests, UpdateSink sink) = 0;
  RequestId Submit(Request request, UpdateSink sink);

  // Ends the open choices with kAbort and their output so far, before the next step. Does nothing
  // if the request has ended.
  virtual void Abort(RequestId id) = 0;

  // While held, waiting choices stay waiting and running ones go on: for a consumer that is behind.
  virtual void HoldAdmission(bool held) = 0;

  // Returns once every rank of the group has carried the command out, so a sink may not call it.
  // Throws RequestError if it is refused, and EngineFailedError after a failure or a `shutdown`.
  virtual control::Outcome Control(const control::Command& command,
                                   const std::stop_token& shutdown = {}) = 0;
  virtual control::State state() const = 0;

  virtual EngineStats Stats() const = 0;
  // [moe_layer][expert]: how many of this engine's rows have chosen each. Empty for a dense model.
  virtual std::vector<int64_t> ExpertTokens() const { return {}; }

  // Why the engine cannot serve: it has failed, a step is stuck, or the weights are torn. Empty
  // while it is healthy.
  virtual std::optional<std::string> Fault() const = 0;
};

// Loads the model and starts the step thread. Throws ConfigError or FileError.
std::unique_ptr<Engine> MakeEngine(const EngineOptions& options);

// One choice from its first token to its end.
using Completion = Update;

// Submits the requests together and waits for them. The result is [request][choice]. Throws as
// SubmitAll() does.
std::vector<std::vector<Completion>> Complete(Engine& engine, std::vector<Request> requests);

}  // namespace waybill
