// Every route, from the body to the reply. Parts: the path, perhaps with a query; the body.
#include <spdlog/spdlog.h>

#include <future>
#include <nlohmann/json.hpp>

#include "engine/admission.h"
#include "harness.h"
#include "model/config.h"
#include "server/failure.h"
#include "server/routes.h"
#include "text/tokenizer.h"

namespace waybill::fuzz {
namespace {

constexpr const char* kModel = "models/sums";
constexpr const char* kTemplate =
    "{{ tools | tojson }} {% for message in messages %} {{ message | tojson }} {% endfor %}"
    "{# <think> </think> <tool_call> </tool_call> #}";

// Checks requests as an engine does, and answers each at once with its prompt's last tokens. It
// carries out no command, so no input reaches a file, a socket or a sidecar.
class EchoingEngine : public Engine {
 public:
  const EngineInfo& info() const override { return info_; }

  std::vector<RequestId> SubmitAll(std::vector<Request> requests, UpdateSink sink) override {
    std::vector<CheckedRequest> checked;
    checked.reserve(requests.size());
    for (Request& request : requests) checked.push_back(admission_.Check(std::move(request)));
    std::vector<RequestId> ids;
    for (const CheckedRequest& request : checked) {
      for (int choice = 0; choice < request.n; ++choice) sink(Answer(request, ids.size(), choice));
      ids.push_back(ids.size());
    }
    return ids;
  }

  void Abort(RequestId /*id*/) override {}
  void HoldAdmission(bool /*held*/) override {}
  control::Outcome Control(const control::Command& /*command*/,
                           const std::stop_token& /*shutdown*/) override {
    return control::Committed();
  }
  control::State state() const override { return {}; }
  EngineStats Stats() const override { return {}; }
  std::optional<std::string> Fault() const override { return std::nullopt; }

 private:
  static ScoredToken Score(TokenId token, int tops, const LogprobOptions& options) {
    return {.token = token,
            .rank = 1,
            .tops = std::vector<TokenLogprob>(std::min(tops, 2), {token}),
            .probes = std::vector<float>(options.probes.size())};
  }

  Update Answer(const CheckedRequest& request, RequestId id, int choice) const {
    const LogprobOptions& options = request.logprobs;
    const std::span<const TokenId> prompt = request.prompt;
    Update update{.request = id, .choice = choice, .finish = Finish()};
    const int length =
        std::min({*request.stop.max_tokens, static_cast<int>(prompt.size()), choice == 0 ? 64 : 1});
    for (const TokenId token : prompt.last(length)) {
      update.tokens.push_back(Score(token, options.top, options));
    }
    for (int at = std::max(*options.prompt_start, 1); choice == 0 && at < std::ssize(prompt);
         ++at) {
      update.prompt_scores.push_back(Score(prompt[at], options.prompt_top, options));
    }
    if (request.trace) {
      const size_t row_ids = static_cast<size_t>(info_.shape.moe_layers) * info_.shape.top_k;
      std::vector<ExpertId> ids((prompt.size() + length - 1) * row_ids);
      for (size_t at = 0; at < ids.size(); ++at) ids[at] = at % info_.shape.experts;
      update.trace.emplace(info_.shape.moe_layers, info_.shape.top_k).Append(ids);
    }
    return update;
  }

  const EngineInfo info_{.options = {.model = kModel, .record_routes = true},
                         .shape = ReadModelConfig(kModel).shape,
                         .moe_layers = {1, 2, 3},
                         .eos_tokens = {2},
                         .tokenizer = std::make_shared<Tokenizer>(kModel),
                         .max_model_len = 512};
  Admission admission_{info_};
};

class Client : public Responder {
 public:
  void Send(HttpResponse response) override { reply_.set_value(std::move(response)); }
  void SendEvents(std::string events, std::function<void()> written) override {
    events_ += events;
    written();
  }
  void EndEvents(std::string events) override {
    reply_.set_value({.body = events_ + events, .content_type = kEvents});
  }
  void OnHangUp(std::function<void()> /*callback*/) override {}

  void CheckReply() {
    const HttpResponse reply = reply_.get_future().get();
    Require(reply.status < 500, reply.body);
    if (reply.content_type == kJsonContentType)
      Require(nlohmann::json::accept(reply.body), "a reply is JSON");
    if (reply.content_type != kEvents) return;
    constexpr std::string_view kData = "data: ";
    for (std::string_view rest = reply.body; rest != "data: [DONE]\n\n";) {
      const size_t end = rest.find("\n\n");
      Require(rest.starts_with(kData) && end != std::string_view::npos, "a stream ends in [DONE]");
      const std::string_view event = rest.substr(kData.size(), end - kData.size());
      Require(nlohmann::json::accept(event) && !event.starts_with(R"({"error")"), event);
      rest.remove_prefix(end + 2);
    }
  }

 private:
  static constexpr std::string_view kEvents = "text/event-stream";

  std::string events_;
  std::promise<HttpResponse> reply_;
};

Backend& TheBackend() {
  spdlog::set_level(spdlog::level::off);
  static Backend backend(
      {.weights_root = Folder(), .served_model_name = "sums", .return_routed_experts = true},
      std::make_unique<EchoingEngine>(), ChatTemplate::Load(kModel, kTemplate));
  return backend;
}

}  // namespace

void Run(std::string_view input) {
  const auto [target, body] = Parts<2>(input);
  const std::string_view path = target.substr(0, target.find('?'));
  const auto route = std::ranges::find(Routes(), path, &Route::path);
  if (route == Routes().end()) return;
  const auto client = std::make_shared<Client>();
  const HttpRequest request{
      .body = std::string(body),
      .query = std::string(target.substr(std::min(path.size() + 1, target.size())))};
  try {
    route->handle(TheBackend(), {request, client, Generation::Clock::now()});
  } catch (const RequestError&) {
    client->Send(CurrentFailure().ToResponse());
  }
  client->CheckReply();
}

}  // namespace waybill::fuzz
