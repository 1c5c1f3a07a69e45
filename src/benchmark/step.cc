#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "benchmark/benchmark.h"
#include "benchmark/subject.h"
#include "model/decoder.h"

namespace waybill {
namespace {

// Of a step that fills the cache, unless a case has more.
constexpr int kFillRows = 2048;
// A GPU's clock follows its load, and is still that of the case before.
constexpr double kClockSettlingSeconds = 0.3;

ModelConfig ReadLayers(const BenchOptions& options, const EngineOptions& engine) {
  const StepBenchOptions& step = options.step;
  if (step.shared_tokens + 1 + step.drafts > step.context) {
    throw ConfigError(fmt::format(
        "--context is {}, but must hold --shared-tokens, --drafts and a new token; use {} or more",
        step.context, step.shared_tokens + 1 + step.drafts));
  }
  ModelConfig config = ReadBenchModel(engine, step.drafts > 0);
  const int layers = std::min(options.layers.value_or(config.shape.layers), config.shape.layers);
  SetLayers(config, {config.is_moe.begin(), config.is_moe.begin() + layers});
  return config;
}

// Builds the steps. Each sequence has a run of pages, but reads its shared ones from its group's
// first. A prefill takes the pool from its start, so it must follow the decoding cases.
class Workload {
 public:
  Workload(const StepBenchOptions& options, const Subject& subject)
      : options_(options),
        subject_(subject),
        sequences_(std::ranges::max(options.batches)),
        longest_prefill_(std::ranges::max(options.prefills)),
        cached_(options.context - 1 - options.drafts),
        shared_pages_(options.shared_tokens / kPageTokens),
        pages_each_(PagesFor(options.context)) {}

  size_t pages() const {
    return std::max<size_t>(
        {Product(sequences_, pages_each_), Product(PagesFor(longest_prefill_)), 1});
  }

  StepLimits limits() const {
    const int draws = std::max(sequences_, 1) * (1 + options_.drafts);
    return {.rows = std::max({draws, longest_prefill_, std::min(cached_, kFillRows)}),
            .ranges = std::max(sequences_, 1),
            .context = std::max(options_.context, longest_prefill_) + options_.drafts,
            .draws = draws,
            .drafts = options_.drafts};
  }

  void FillCache(Executor& executor) const {
    const int rows = limits().rows;
    for (int sequence = 0; sequence < sequences_; ++sequence) {
      const int start = sequence == LeaderOf(sequence) ? 0 : shared_pages_ * kPageTokens;
      for (int first = start; first < cached_; first += rows) {
        Step step;
        AddRange(step, {first, std::min(rows, cached_ - first)}, sequence, /*draws=*/0);
        AppendPages(step, sequence);
        executor.Run(step);
      }
    }
  }

  // Every repeat has new tokens at the same positions, so the context stays as it is.
  Step Decode(int sequences, int repeat) const {
    Step step = {.drafts = options_.drafts};
    const int rows = 1 + options_.drafts;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      if (options_.drafts > 0) {
        step.proposals.push_back({.range = sequence,
                                  .first_draw = sequence * rows,
                                  .verified = options_.drafts,
                                  .noise_stream = DeriveKey(repeat, sequence)});
      }
      AddRange(step, {cached_, rows}, DeriveKey(repeat, sequence), rows);
      AppendPages(step, sequence);
    }
    return step;
  }

  Step Prefill(int tokens, int repeat) const {
    Step step;
    AddRange(step, {0, tokens}, repeat, /*draws=*/1);
    for (PageId page = 0; page < PagesFor(tokens); ++page) step.pages.push_back(page);
    return step;
  }

 private:
  int PagesFor(int positions) const { return CeilDiv(positions + options_.drafts, kPageTokens); }
  int LeaderOf(int sequence) const { return sequence - sequence % options_.group_size; }

  void AppendPages(Step& step, int sequence) const {
    for (int page = 0; page < pages_each_; ++page) {
      const int owner = page < shared_pages_ ? LeaderOf(sequence) : sequence;
      step.pages.push_back(owner * pages_each_ + page);
    }
  }

  // Its pages must be appended next. Its last `draws` rows sample.
  void AddRange(Step& step, Range range, uint64_t key, int draws) const {
    range.first_page = static_cast<int>(step.pages.size());
    step.ranges.push_back(range);
    const int end = range.first_position + range.count;
    for (int position = range.first_position; position < end; ++position) {
      Successor next = {.token = subject_.RandomToken(key, position + 1)};
      if (position >= end - draws) {
        next = {.draw = static_cast<int>(step.draws.size())};
        step.draws.push_back({.row = static_cast<int>(step.tokens.size()),
                              .noise_key = DeriveKey(key, position + 1),
                              .temperature = 1,
                              .top_p = options_.top_p});
      }
      step.tokens.push_back(subject_.RandomToken(key, position));
      if (options_.drafts > 0) step.successors.push_back(next);
    }
  }

  const StepBenchOptions& options_;
  const Subject& subject_;
  int sequences_;
  int longest_prefill_;
  int cached_;  // Positions of a decoding sequence before its new ones.
  int shared_pages_;
  int pages_each_;
};

// One layer's attention. A page that several sequences share is read once.
Cost AttentionFloor(const Subject& subject, const Step& step) {
  const DecoderShape& shape = subject.config.shape;
  std::set<PageId> read;
  double positions = 0;
  double pairs = 0;
  for (const Range& range : step.ranges) {
    const int end = range.first_position + range.count;
    for (int first = 0; first < end; first += kPageTokens) {
      const PageId page = step.pages[range.first_page + first / kPageTokens];
      if (read.insert(page).second) positions += std::min(kPageTokens, end - first);
    }
    pairs += range.count * (range.first_position + 1.0 + end) / 2;
  }
  const double pages = positions / kPageTokens / (shape.layers + shape.draft_layers);
  return subject.ceilings.Of(pages * subject.device->PageBytes(shape),
                             4 * pairs * shape.heads * shape.head_dim);
}

// All of a layer but its attention.
Cost MatricesFloor(const Subject& subject, const LayerWeights& layer, int rows, double used) {
  const Ceilings& ceilings = subject.ceilings;
  const Cost projections = ceilings.Of(layer.attention.qkv.weights.shape, rows) +
                           ceilings.Of(layer.attention.out.weights.shape, rows);
  const auto* moe = std::get_if<MoeBlock>(&layer.ffn);
  if (moe == nullptr) return projections + subject.Floor(std::get<DenseBlock>(layer.ffn).mlp, rows);
  return projections + ceilings.Of(moe->router.weights.shape, rows) +
         subject.Floor(*moe, rows, used) + subject.Floor(moe->shared, rows);
}

Cost StepFloor(const Subject& subject, const DecoderWeights& weights, const Step& step,
               double experts_used) {
  const Ceilings& ceilings = subject.ceilings;
  const int rows = static_cast<int>(step.tokens.size());
  const Cost attention = AttentionFloor(subject, step);
  Cost cost = ceilings.Of(weights.head.weights.shape, step.draws.size());
  for (const LayerWeights& layer : weights.layers) {
    cost = cost + attention + MatricesFloor(subject, layer, rows, experts_used);
  }
  if (step.drafts == 0) return cost;
  const DraftWeights& draft = *weights.draft;
  const int proposals = static_cast<int>(step.proposals.size());
  const Cost each =
      ceilings.Of(draft.own_join.projection.weights.shape, proposals) + attention +
      MatricesFloor(subject, draft.layer, proposals, subject.ExpertsUsedIfUniform(proposals)) +
      ceilings.Of(draft.head.weights.shape, proposals);
  return cost + step.drafts * each;
}

void CheckFinite(const StepResult& result) {
  if (std::ranges::count(result.draws, kNoToken, &DrawResult::token) == 0) return;
  throw Error("a step's logits are not finite, so its time means nothing");
}

}  // namespace

void BenchStep(const BenchOptions& options, const EngineOptions& engine, std::ostream& out) {
  Subject subject(engine, ReadLayers(options, engine));
  Device& device = *subject.device;
  const DecoderShape& shape = subject.config.shape;
  const Workload workload(options.step, subject);
  const size_t cache_bytes = workload.pages() * device.PageBytes(shape);
  const size_t needed = WeightBytes(device, subject.config) + cache_bytes +
                        device.ScratchBytes(shape, workload.limits());
  if (const size_t free = device.memory().free; needed > free) {
    throw ConfigError(
        fmt::format("these cases need {} MiB, but {} has {} free; lower --batch, "
                    "--context, --prefill or --layers, or use --quantization",
                    needed >> 20, device.name(), free >> 20));
  }
  Decoder decoder(device, subject.config);
  decoder.Randomize();
  const auto cache = device.Allocate(ArenaTag::kCache, cache_bytes);
  const auto executor = device.MakeExecutor(shape, workload.limits());
  executor->Bind(*cache, [&](Operations& operations) { decoder.Forward(operations); });

  workload.FillCache(*executor);
  // A shared host's rates drift in the seconds that all this takes.
  if (!subject.on_gpu) subject.ceilings.MeasureCpu(engine);

  std::vector<Figure> setup = subject.Describe();
  setup.emplace_back("drafts", options.step.drafts);
  setup.emplace_back("group_size", options.step.group_size);
  setup.emplace_back("shared_tokens", options.step.shared_tokens / kPageTokens * kPageTokens);
  Report report(out, options.json, std::move(setup));
  const auto run_case = [&](std::string_view name, auto make_step, int tokens) {
    if (tokens == 0) return;
    std::vector<double> times;
    double used = 0;
    Step step = std::invoke(make_step, workload, tokens, 0);
    const auto warming = BenchClock::now();
    do {
      executor->Run(step);
    } while (subject.on_gpu && SecondsSince(warming) < kClockSettlingSeconds);
    for (int repeat = 1; repeat <= options.repeats; ++repeat) {
      step = std::invoke(make_step, workload, tokens, repeat);
      const auto start = BenchClock::now();
      const StepResult result = executor->Run(step);
      const double seconds = SecondsSince(start);
      CheckFinite(result);
      times.push_back(seconds);
      used += subject.ExpertsUsed(result.routes) / options.repeats;
    }
    const double seconds = Quantile(times, 0.5);
    const Range& range = step.ranges.front();
    const Cost floor = StepFloor(subject, decoder.weights(), step, used);
    report.AddRow(
        {{"case", name},
         {"tokens", static_cast<double>(tokens)},
         {"context", static_cast<double>(range.first_position + range.count)},
         {"ms", 1e3 * seconds, 3},
         {"floor_ms", 1e3 * floor.seconds, 3},
         {"read_mb", floor.bytes / 1e6, 1},
         {"gflop", floor.flops / 1e9, 2},
         {"tokens_per_second", tokens / seconds},
         {"experts_used", used, 1},
         {"if_uniform", subject.ExpertsUsedIfUniform(static_cast<int>(step.tokens.size())), 1}});
  };
  for (const int batch : options.step.batches) run_case("decode", &Workload::Decode, batch);
  for (const int tokens : options.step.prefills) run_case("prefill", &Workload::Prefill, tokens);
}

}  // namespace waybill
