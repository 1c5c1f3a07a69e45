#include "waybill.h"

#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/hub.h"
#include "engine/engine.h"
#include "model/config.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace waybill::api {
namespace {

DeviceChoice ChoiceOf(Device device) {
  if (device == Device::kAuto) return DeviceChoice::kAuto;
  return device == Device::kCuda ? DeviceChoice::kCuda : DeviceChoice::kCpu;
}

std::unique_ptr<Engine> Start(const std::filesystem::path& folder, const Options& options) {
  return MakeEngine({.model = folder,
                     .device = ChoiceOf(options.device),
                     .quantization = options.quantization,
                     .max_model_len = options.max_model_len,
                     .max_num_seqs = options.max_num_seqs,
                     .gpu_memory_utilization = options.gpu_memory_utilization,
                     .threads = options.threads,
                     .record_routes = ReadModelConfig(folder).shape.moe_layers > 0});
}

const Tokenizer& TokenizerOf(const Engine& engine) {
  const EngineInfo& info = engine.info();
  if (info.tokenizer) return *info.tokenizer;
  throw FileError(info.options.model.string() + " has no tokenizer.json; give and take token ids");
}

Rollout RolloutOf(const Completion& completion) {
  const Finish& finish = completion.finish.value();
  if (finish.reason == FinishReason::kError) throw Error(finish.error);
  Rollout rollout = {.stopped = finish.reason == FinishReason::kStopToken};
  for (const ScoredToken& token : completion.tokens) {
    rollout.tokens.push_back(token.token);
    rollout.logprobs.push_back(token.logprob);
  }
  if (completion.trace) rollout.routes = completion.trace->Flatten();
  return rollout;
}

}  // namespace

struct Model::Parts {
  Parts(const std::filesystem::path& folder, const Options& options)
      : chat_template(ChatTemplate::Load(folder)), engine(Start(folder, options)) {}

  std::optional<ChatTemplate> chat_template;
  std::unique_ptr<Engine> engine;
  std::mutex updating;
};

Model::Model(const std::string& model, const Options& options)
    : parts_(std::make_unique<Parts>(ResolveModel(model), options)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

RoutingShape Model::routing_shape() const {
  const EngineInfo& info = parts_->engine->info();
  return {info.moe_layers, info.shape.experts, info.shape.top_k};
}

std::vector<Token> Model::Encode(std::string_view text) const {
  return TokenizerOf(*parts_->engine).Encode(text, /*add_special_tokens=*/true);
}

std::vector<Token> Model::EncodeChat(std::span<const Message> messages) const {
  const Engine& engine = *parts_->engine;
  if (!parts_->chat_template) {
    throw FileError(engine.info().options.model.string() + " has no chat template; use Encode()");
  }
  auto chat = nlohmann::ordered_json::array();
  for (const auto& [role, content] : messages)
    chat.push_back({{"role", role}, {"content", content}});
  return TokenizerOf(engine).Encode(
      parts_->chat_template->Render(chat, nullptr, /*add_generation_prompt=*/true, nullptr));
}

std::string Model::Decode(std::span<const Token> tokens) const {
  return TokenizerOf(*parts_->engine).Decode(tokens, {.skip_special_tokens = true});
}

std::vector<std::vector<Rollout>> Model::RollOut(std::span<const Prompt> prompts,
                                                 const Sampling& sampling) {
  Engine& engine = *parts_->engine;
  std::vector<Request> requests;
  for (const Prompt& prompt : prompts) {
    requests.push_back(
        {.prompt = prompt.tokens,
         .n = sampling.n,
         .sampling = {.temperature = sampling.temperature,
                      .top_k = sampling.top_k,
                      .top_p = sampling.top_p,
                      .seed = prompt.seed},
         .stop = {.max_tokens = sampling.max_tokens, .token_ids = sampling.stop_tokens},
         .trace = engine.info().options.record_routes,
         .stream = false});
  }
  std::vector<std::vector<Rollout>> groups;
  for (const std::vector<Completion>& choices : Complete(engine, std::move(requests))) {
    std::vector<Rollout>& group = groups.emplace_back();
    for (const Completion& choice : choices) group.push_back(RolloutOf(choice));
  }
  return groups;
}

void Model::UpdateWeights(const std::string& folder) {
  Engine& engine = *parts_->engine;
  const std::lock_guard lock(parts_->updating);
  engine.Control(control::Pause{control::Pause::Mode::kWait});
  try {
    engine.Control(control::Load{folder});
  } catch (const RequestError&) {
    engine.Control(control::Resume{});
    throw;
  }
  engine.Control(control::Resume{});
}

}  // namespace waybill::api
