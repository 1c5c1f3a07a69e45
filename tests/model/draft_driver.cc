// Lets test_draft.py see a draft layer's logits: `draft_driver FOLDER cpu|cuda` answers the JSON
// list of steps on stdin with a list of results. A step is one range of one sequence:
//
//   {"tokens": the sequence so far, "first": the range's first position, "pages": [...]}
//
// Its result is the greedy next token, kMaxDrafts greedy drafts after it, and their logits.
#include <iostream>
#include <nlohmann/json.hpp>

#include "cpu/cpu.h"
#include "cuda/cuda_backend.h"
#include "model/decoder.h"

namespace waybill {
namespace {

using Json = nlohmann::json;

constexpr int kPages = 32;
constexpr StepLimits kLimits = {
    .rows = 256, .ranges = 1, .context = 256, .draws = 1, .drafts = kMaxDrafts};

Step ReadStep(const Json& call) {
  const auto tokens = call.at("tokens").get<std::vector<TokenId>>();
  const int first = call.at("first");
  const int count = static_cast<int>(tokens.size()) - first;
  Step step = {.ranges = {{first, count}},
               .tokens = {tokens.begin() + first, tokens.end()},
               .pages = call.at("pages").get<std::vector<PageId>>(),
               .draws = {{.row = count - 1}},
               .proposals = {Proposal{}}};
  for (int row = 1; row < count; ++row) step.successors.push_back({.token = step.tokens[row]});
  step.successors.push_back({.draw = 0});
  return step;
}

// Only the last draft's logits can be read, so the step runs once for each.
Json Answer(Executor& executor, Step step) {
  Json answer;
  for (step.drafts = 1; step.drafts <= kMaxDrafts; ++step.drafts) {
    const StepResult result = executor.Run(step);
    answer["token"] = result.draws[0].token;
    answer["drafts"].push_back(result.drafts.back());
    answer["logits"].push_back(executor.ReadDraftLogits());
  }
  return answer;
}

Json AnswerAll(const std::filesystem::path& folder, Device& device, const Json& calls) {
  const ModelConfig config = ReadModelConfig(folder, {}, /*with_draft=*/true);
  Decoder decoder(device, config);
  decoder.Load(folder);
  const auto cache = device.Allocate(ArenaTag::kCache, kPages * device.PageBytes(config.shape));
  const auto executor = device.MakeExecutor(config.shape, kLimits);
  executor->Bind(*cache, [&](Operations& operations) { decoder.Forward(operations); });
  Json answers = Json::array();
  for (const Json& call : calls) answers.push_back(Answer(*executor, ReadStep(call)));
  return answers;
}

}  // namespace
}  // namespace waybill

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    const auto device = std::string_view(argv[2]) == "cuda"
                            ? waybill::cuda::MakeDevice()
                            : waybill::cpu::MakeDevice({.threads = 1});
    std::cout << waybill::AnswerAll(argv[1], *device, nlohmann::json::parse(stdin)).dump();
  } catch (const std::exception& error) {
    std::cerr << error.what();
    return 1;
  }
}
