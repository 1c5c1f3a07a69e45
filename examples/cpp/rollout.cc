// Samples two answers, and prints them with their routes. With a second checkpoint, it then takes
// those weights and samples again. docs/installing.md says how to build it.
#include <waybill/waybill.h>

#include <array>
#include <cstddef>
#include <exception>
#include <iostream>
#include <numeric>
#include <span>

namespace api = waybill::api;

namespace {

void Ask(api::Model& model, const std::string& question) {
  const std::array chat = {api::Message{"user", question}};
  const std::array prompts = {api::Prompt{.tokens = model.EncodeChat(chat), .seed = 1}};
  const auto groups = model.RollOut(prompts, {.n = 2, .max_tokens = 32});

  const api::RoutingShape shape = model.routing_shape();
  const size_t row_size = shape.moe_layers.size() * shape.top_k;
  for (const api::Rollout& rollout : groups[0]) {
    std::cout << "answer: " << model.Decode(rollout.tokens) << '\n'
              << "log-probability: "
              << std::accumulate(rollout.logprobs.begin(), rollout.logprobs.end(), 0.0) << '\n'
              << "experts of the last row:";
    for (const int expert : std::span(rollout.routes).last(row_size)) std::cout << ' ' << expert;
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: rollout MODEL QUESTION [NEW_WEIGHTS]\n";
    return 2;
  }
  try {
    api::Model model(argv[1]);
    Ask(model, argv[2]);
    if (argc == 4) {
      model.UpdateWeights(argv[3]);
      Ask(model, argv[2]);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
