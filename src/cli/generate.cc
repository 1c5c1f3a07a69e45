#include "cli/generate.h"

#include <spdlog/spdlog.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>
#include <ostream>
#include <utility>

#include "base/errors.h"
#include "cli/expert_table.h"
#include "engine/engine.h"
#include "model/config.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

using Json = nlohmann::ordered_json;

// Carries updates from the step thread, which must not wait for a slow terminal.
class Mailbox {
 public:
  void Put(Update update) {
    const std::lock_guard lock(mutex_);
    updates_.push_back(std::move(update));
    filled_.notify_one();
  }

  Update Take() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !updates_.empty(); });
    Update update = std::move(updates_.front());
    updates_.pop_front();
    return update;
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Update> updates_;
};

struct Answer {
  std::string text;  // Without the end token.
  std::vector<TokenId> ids;
  std::vector<float> logprobs;
  bool cut_short = false;
  std::optional<Trace> trace;
};

std::string PromptText(const GenerateOptions& options, const std::filesystem::path& model) {
  if (options.raw) return options.prompt;
  const std::optional<ChatTemplate> chat = ChatTemplate::Load(model, options.chat_template);
  if (!chat) {
    throw ConfigError(model.string() + " has no chat template; use --raw or --chat-template");
  }
  Json messages = Json::array();
  if (!options.system.empty())
    messages.push_back({{"role", "system"}, {"content", options.system}});
  messages.push_back({{"role", "user"}, {"content", options.prompt}});
  return chat->Render(messages, nullptr, /*add_generation_prompt=*/true, nullptr);
}

Request MakeRequest(const GenerateOptions& options, const EngineInfo& info, std::string_view text) {
  const SamplingParams& defaults = info.sampling_defaults;
  return {.prompt = info.tokenizer->Encode(text, /*add_special_tokens=*/options.raw),
          .sampling = {.temperature = options.temperature.value_or(defaults.temperature),
                       .top_k = options.top_k.value_or(defaults.top_k),
                       .top_p = options.top_p.value_or(defaults.top_p),
                       .min_p = options.min_p.value_or(defaults.min_p),
                       .repetition_penalty =
                           options.repetition_penalty.value_or(defaults.repetition_penalty),
                       .presence_penalty = options.presence_penalty,
                       .frequency_penalty = options.frequency_penalty,
                       .seed = options.seed},
          .stop = {.max_tokens = options.max_tokens, .ignore_eos = options.ignore_eos},
          .logprobs = {.mode = options.logprobs_mode},
          .trace = info.options.record_routes};
}

// Also writes the text to `live`, unless that is null, as it comes.
Answer Ask(Engine& engine, const Request& request, Detokenizer detokenizer, std::ostream* live) {
  const auto mailbox = std::make_shared<Mailbox>();
  engine.Submit(request, [mailbox](Update update) { mailbox->Put(std::move(update)); });
  Answer answer;
  Update update;
  while (!update.finish) {
    update = mailbox->Take();
    const bool stopped = update.finish && update.finish->reason == FinishReason::kStopToken;
    std::string piece;
    for (const ScoredToken& token : update.tokens) {
      answer.ids.push_back(token.token);
      answer.logprobs.push_back(token.logprob);
      if (!stopped || &token != &update.tokens.back()) piece += detokenizer.Push(token.token);
    }
    if (update.finish) piece += detokenizer.Finish();
    if (live != nullptr) *live << piece << std::flush;
    answer.text += piece;
  }
  if (update.finish->reason == FinishReason::kError) throw Error(update.finish->error);
  answer.cut_short = update.finish->reason == FinishReason::kLength;
  answer.trace = std::move(update.trace);
  return answer;
}

Json Routes(const Trace& trace) {
  Json rows = Json::array();
  for (size_t row = 0; row < trace.rows(); ++row) {
    Json& layers = rows.emplace_back();
    for (size_t layer = 0; layer < trace.moe_layers(); ++layer) {
      layers.push_back(trace.Row(row).subspan(layer * trace.top_k(), trace.top_k()));
    }
  }
  return rows;
}

Json ToJson(const Request& request, const Answer& answer, const EngineInfo& info) {
  return {{"text", answer.text},
          {"finish_reason", answer.cut_short ? "length" : "stop"},
          {"prompt_token_ids", request.prompt},
          {"token_ids", answer.ids},
          {"logprobs", answer.logprobs},
          {"moe_layers", info.moe_layers},
          {"routed_experts", answer.trace ? Routes(*answer.trace) : Json()}};
}

// The last token is never fed back to the model, so it has no experts.
std::string TableOfAnswer(const Request& request, const Answer& answer, const EngineInfo& info) {
  std::vector<TokenRoutes> rows;
  for (size_t row = request.prompt.size(); row < answer.trace->rows(); ++row) {
    rows.push_back({info.tokenizer->vocabulary().Bytes(answer.ids[row - request.prompt.size()]),
                    answer.trace->Row(row)});
  }
  return ExpertTable(rows, info.moe_layers, info.shape.experts, info.shape.top_k);
}

}  // namespace

void Generate(const GenerateOptions& options, EngineOptions engine_options, std::ostream& out) {
  const bool has_experts = ReadModelConfig(engine_options.model).shape.moe_layers > 0;
  if (options.show_experts && !has_experts) {
    throw ConfigError("--show-experts needs a mixture-of-experts model, and this one is dense");
  }
  const std::string text = PromptText(options, engine_options.model);
  engine_options.record_routes = has_experts && (options.show_experts || options.json);
  engine_options.max_num_seqs = engine_options.max_num_seqs.value_or(1);
  const std::unique_ptr<Engine> engine = MakeEngine(engine_options);
  const EngineInfo& info = engine->info();
  if (!info.tokenizer) {
    throw FileError(engine_options.model.string() + " has no tokenizer.json, which generate needs");
  }

  const Request request = MakeRequest(options, info, text);
  const SamplingParams& sampling = request.sampling;
  spdlog::info("sampling with temperature {}, top_k {}, top_p {}, min_p {}, repetition_penalty {}",
               sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p,
               sampling.repetition_penalty);
  const Detokenizer detokenizer(info.tokenizer->vocabulary(), {.continues_text = options.raw});
  const Answer answer = Ask(*engine, request, detokenizer, options.json ? nullptr : &out);
  if (options.json) {
    out << ToJson(request, answer, info).dump() << '\n';
    return;
  }
  out << '\n';
  if (options.show_experts) out << '\n' << TableOfAnswer(request, answer, info);
  out.flush();
  if (answer.cut_short) {
    spdlog::warn("the answer was cut at {} tokens by --max-tokens or the context length",
                 answer.ids.size());
  }
}

}  // namespace waybill
