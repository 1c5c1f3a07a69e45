#include <fmt/format.h>

#include <algorithm>

#include "benchmark/benchmark.h"
#include "benchmark/subject.h"
#include "model/decoder.h"

namespace waybill {
namespace {

// Each layer's weights then push those of the others out of the caches.
constexpr int kDefaultLayers = 8;

ModelConfig ReadMoeLayers(const BenchOptions& options, const EngineOptions& engine) {
  ModelConfig config = ReadBenchModel(engine);
  if (config.shape.moe_layers == 0) {
    throw ConfigError(fmt::format("{} is a dense model; name one with experts, or use `bench step`",
                                  engine.model.string()));
  }
  const int layers = std::min(options.layers.value_or(kDefaultLayers), config.shape.moe_layers);
  SetLayers(config, std::vector(layers, true));
  if (!options.experts.with_shared) config.shared_width = 0;
  return config;
}

void RunLayers(const DecoderWeights& weights, bool with_experts, Operations& operations) {
  operations.Embed(weights.embedding);
  for (const LayerWeights& layer : weights.layers) {
    MoeBlock block = std::get<MoeBlock>(layer.ffn);
    if (!with_experts) block.shared = {};  // A back end may start those as it routes.
    operations.Route(block);
    if (!with_experts) continue;  // There is nothing to combine.
    operations.RunExperts(block);
    operations.Combine(block);
  }
}

}  // namespace

void BenchExperts(const BenchOptions& options, const EngineOptions& engine, std::ostream& out) {
  const Subject subject(engine, ReadMoeLayers(options, engine));
  Device& device = *subject.device;
  const DecoderShape& shape = subject.config.shape;
  Decoder decoder(device, subject.config);
  decoder.Randomize();
  const DecoderWeights& weights = decoder.weights();

  // No pass attends, so one page stands for all.
  const auto cache = device.Allocate(ArenaTag::kCache, device.PageBytes(shape));
  const int most = std::ranges::max(options.experts.tokens);
  const auto make_executor = [&](bool with_experts) {
    auto executor =
        device.MakeExecutor(shape, {.rows = most, .ranges = 1, .context = most, .draws = 1});
    executor->Bind(*cache, [&weights, with_experts](Operations& operations) {
      RunLayers(weights, with_experts, operations);
    });
    return executor;
  };
  const auto with = make_executor(true);
  const auto without = make_executor(false);

  Report report(out, options.json, subject.Describe());
  for (const int tokens : options.experts.tokens) {
    Step step = {.ranges = {{.count = tokens}},
                 .tokens = std::vector<TokenId>(tokens),
                 .pages = std::vector<PageId>(CeilDiv(tokens, kPageTokens))};
    std::vector<double> differences;
    double used = 0;
    for (int repeat = 0; repeat <= options.repeats; ++repeat) {
      for (int row = 0; row < tokens; ++row) step.tokens[row] = subject.RandomToken(repeat, row);
      auto start = BenchClock::now();
      without->Run(step);
      const double rest = SecondsSince(start);
      start = BenchClock::now();
      const StepResult result = with->Run(step);
      const double all = SecondsSince(start);
      if (repeat == 0) continue;  // It warms up.
      differences.push_back(all - rest);
      used += subject.ExpertsUsed(result.routes) / options.repeats;
    }
    const auto& block = std::get<MoeBlock>(weights.layers.front().ffn);
    const Cost floor = subject.Floor(block, tokens, used) + subject.Floor(block.shared, tokens);
    report.AddRow({{"tokens", static_cast<double>(tokens)},
                   {"us", 1e6 * Quantile(differences, 0.5) / shape.layers, 1},
                   {"floor_us", 1e6 * floor.seconds, 1},
                   {"experts_used", used, 1},
                   {"if_uniform", subject.ExpertsUsedIfUniform(tokens), 1}});
  }
}

}  // namespace waybill
