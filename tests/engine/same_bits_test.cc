// The same requests give the same bits under every pair of settings. A new feature adds an axis.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <future>
#include <set>
#include <tuple>

#include "cpu/cpu.h"
#include "engine/engine.h"
#include "model/weight_table.h"
#include "rank_engines.h"
#include "small_models.h"
#include "support/backends.h"
#include "support/safetensors_writer.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

struct Setting {
  std::string name;
  std::function<void(EngineOptions&)> apply;
};
using Axis = std::vector<Setting>;

template <class Field, class Value>
Axis AxisOf(std::string_view name, Field EngineOptions::* field, const std::vector<Value>& values) {
  Axis axis;
  for (const Value& value : values) {
    axis.push_back({fmt::format("{}={}", name, value),
                    [=](EngineOptions& options) { options.*field = value; }});
  }
  return axis;
}

using Results = std::vector<std::vector<Completion>>;

// Drafts from the answers of an earlier run, since random weights make poor ones.
class Oracle {
 public:
  void Learn(const std::vector<Request>& requests, const Results& results) {
    for (size_t i = 0; i < requests.size(); ++i) {
      for (const Completion& choice : results[i]) {
        Answer& answer = answers_.emplace_back(requests[i].prompt, choice.choice);
        for (const ScoredToken& drawn : choice.tokens) answer.tokens.push_back(drawn.token);
      }
    }
  }

  // Its draft is wrong at one position in `period`, or never if that is 0. The last token repeats.
  Proposer Spoiled(int period) const {
    return [this, period](std::span<const TokenId> tokens, int choice) {
      const std::vector<TokenId>& answer = Find(tokens, choice);
      std::vector<TokenId> drafts;
      for (size_t at = tokens.size(); drafts.size() < kMaxDrafts; ++at) {
        const TokenId right = answer[std::min(at, answer.size() - 1)];
        drafts.push_back(period > 0 && Mix64(at) % period == 0 ? (right == 0 ? 1 : 0) : right);
      }
      return drafts;
    };
  }

 private:
  struct Answer {
    std::vector<TokenId> tokens;  // With the prompt.
    int choice = 0;
  };

  const std::vector<TokenId>& Find(std::span<const TokenId> tokens, int choice) const {
    for (const Answer& answer : answers_) {
      if (answer.choice == choice && answer.tokens.size() > tokens.size() &&
          std::equal(tokens.begin(), tokens.end(), answer.tokens.begin())) {
        return answer.tokens;
      }
    }
    throw std::runtime_error("a choice has left its reference");
  }

  std::vector<Answer> answers_;
};

Axis DraftAxis(const Oracle& oracle) {
  const std::pair<const char*, SpeculationOptions> kinds[] = {
      {"none", {}},
      {"right", {.drafts = 3, .model_drafts = 3, .adaptive = false, .proposer = oracle.Spoiled(0)}},
      {"wrong", {.drafts = 1, .model_drafts = 1, .adaptive = false, .proposer = oracle.Spoiled(1)}},
      {"mixed", {.drafts = 5, .adaptive = false, .proposer = oracle.Spoiled(3)}},
      {"own", {.drafts = 4, .model_drafts = 2, .min_ngram = 1}},
  };
  Axis axis;
  for (const auto& kind : kinds) {
    axis.push_back({fmt::format("drafts={}", kind.first),
                    [kind](EngineOptions& options) { options.speculation = kind.second; }});
  }
  return axis;
}

// What the engines go through before the requests come. See Relive().
Axis PastAxis() {
  const auto past = [](const char* name, WeightStaging staging) {
    return Setting{name, [=](EngineOptions& options) { options.weight_staging = staging; }};
  };
  return {past("past=none", WeightStaging::kAuto), past("past=update", WeightStaging::kReserve),
          past("past=release,update_in_place", WeightStaging::kOff)};
}

template <class Field, class Value>
Axis AxisOf(std::string_view name, Field ParallelOptions::* field,
            const std::vector<Value>& values) {
  Axis axis;
  for (const Value& value : values) {
    axis.push_back({fmt::format("{}={}", name, value),
                    [=](EngineOptions& options) { options.parallel.*field = value; }});
  }
  return axis;
}

// Completes the ranks' settings: two nodes, or three, and a placement file if it is wanted or there
// are too few experts. That scatters them, and copies one more to each rank.
EngineOptions LaidOut(EngineOptions options, int experts) {
  ParallelOptions& parallel = options.parallel;
  parallel.expert_parallel = true;
  parallel.ranks_per_node = parallel.ranks % 2 == 0 ? parallel.ranks / 2 : 1;
  if (parallel.expert_placement.empty() && parallel.ranks <= experts) return options;
  std::vector<std::vector<std::set<int>>> layers(2, std::vector<std::set<int>>(parallel.ranks));
  for (int layer = 0; layer < 2; ++layer) {
    for (int i = 0; i < experts; ++i) layers[layer][DeriveKey(layer, i) % parallel.ranks].insert(i);
    for (int rank = 0; rank < parallel.ranks; ++rank)
      layers[layer][rank].insert(3 * rank % experts);
  }
  std::string json = fmt::format("{}", layers);
  std::ranges::replace(json, '{', '[');
  std::ranges::replace(json, '}', ']');
  parallel.expert_placement = options.model / "placement.json";
  WriteFile(parallel.expert_placement, R"({"layers": )" + json + "}");
  return options;
}

constexpr int kTightPool = 12 * kPageTokens;

// The first settings make the reference: one sequence at a time, nothing cached or pre-empted.
std::vector<Axis> Axes(bool on_gpu, bool with_ranks, const Oracle& oracle) {
  using Options = EngineOptions;
  std::vector<Axis> axes = {
      AxisOf("batch", &Options::max_num_seqs, std::vector{1, 5, 96}),
      AxisOf("chunk", &Options::max_num_batched_tokens, std::vector{200, 37, 2048}),
      AxisOf("prefix_cache", &Options::prefix_caching, std::vector{false, true}),
      AxisOf("pool", &Options::max_total_tokens, std::vector{16'384, kTightPool}),
      DraftAxis(oracle),
      PastAxis(),
  };
  if (with_ranks) {
    using Ranks = ParallelOptions;
    axes.push_back(AxisOf("ranks", &Ranks::ranks, std::vector{1, 2, 3, 4, 8}));
    axes.push_back(AxisOf("two_stage", &Ranks::two_stage, std::vector{false, true}));
    axes.push_back(AxisOf("placement", &Ranks::expert_placement, std::vector{"", "scattered"}));
    axes.push_back(AxisOf("dispatch", &Ranks::max_dispatch_tokens, std::vector{256, 24}));
  }
  if (on_gpu) {
    axes.push_back(AxisOf("graphs", &Options::graphs, std::vector{false, true}));
  } else {
    axes.push_back(AxisOf("threads", &Options::threads, std::vector{1, 3}));
    axes.push_back(AxisOf("simd", &Options::simd_target, cpu::SimdTargets()));
  }
  return axes;
}

using Combination = std::vector<size_t>;  // One setting of each axis.
using Pairs = std::set<std::tuple<size_t, size_t, size_t, size_t>>;

Pairs UnmetPairs(const Combination& combination, const Pairs& met) {
  Pairs pairs;
  for (size_t a = 0; a < combination.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      const std::tuple pair(a, combination[a], b, combination[b]);
      if (!met.contains(pair)) pairs.insert(pair);
    }
  }
  return pairs;
}

// The reference; then the same with the last batch and chunk, which makes the largest steps; then,
// until every pair has met, the best of some seeded candidates.
std::vector<Combination> CoverPairs(const std::vector<Axis>& axes, uint64_t seed) {
  size_t pairs = 0;
  for (size_t a = 0; a < axes.size(); ++a) {
    for (size_t b = 0; b < a; ++b) pairs += axes[a].size() * axes[b].size();
  }
  std::vector<Combination> cover(2, Combination(axes.size()));
  for (size_t axis : {0, 1}) cover[1][axis] = axes[axis].size() - 1;
  Pairs met;
  for (const Combination& combination : cover) met.merge(UnmetPairs(combination, met));
  for (uint64_t draw = 0; met.size() < pairs;) {
    Combination best = cover[0];
    for (int i = 0; i < 40; ++i) {
      Combination candidate;
      for (const Axis& axis : axes) candidate.push_back(DeriveKey(seed, draw++) % axis.size());
      if (UnmetPairs(candidate, met).size() > UnmetPairs(best, met).size()) best = candidate;
    }
    if (best == cover[0]) continue;
    met.merge(UnmetPairs(best, met));
    cover.push_back(best);
  }
  return cover;
}

std::vector<Request> Workload(bool with_images) {
  std::vector<Request> requests;
  const auto add = [&](int prompt_size, int max_tokens, int theme,
                       SamplingParams sampling) -> Request& {
    Request& request = requests.emplace_back(SmallRequest(prompt_size, max_tokens, theme));
    request.sampling = std::move(sampling);
    request.sampling.seed = requests.size();
    return request;
  };
  // These five start together in the tight pool, and then outgrow it.
  add(120, 30, 1, {.temperature = 0}).logprobs = {.top = 3};
  add(121, 30, 2, {.temperature = 0.7f, .top_p = 0.9f}).logprobs = {
      .mode = LogprobMode::kProcessed, .top = 2, .kept_sets = true};
  add(122, 30, 3, {.top_k = 20, .min_p = 0.05f}).logprobs = {.mode = LogprobMode::kTempered};
  add(123, 30, 4,
      {.repetition_penalty = 1.3f, .presence_penalty = 0.5f, .frequency_penalty = 0.2f});
  add(124, 30, 5, {.logit_bias = {{7, 2}}}).logprobs = {.prompt_start = 0, .probes = {7, 300}};
  // Long prompts that begin alike.
  add(650, 8, 6, {.top_p = 0.8f}).n = 3;
  add(640, 3, 6, {.temperature = 0});
  add(200, 0, 6, {}).logprobs = {.prompt_start = 130, .prompt_top = 2};
  // More ranges of one than a tile has rows.
  add(9, 3, 7, {}).n = 70;
  add(1, 4, 8, {}).trace = false;
  if (!with_images) return requests;
  // Pages and chunks end inside these. The first request has none, and the long ones share theirs.
  for (int i = 1; i < 5; ++i) AddImage(requests[i], 20 * i, i + 1, 6 - i);
  for (int i = 5; i < 8; ++i) AddImage(requests[i], 100, 5, 7);
  for (int i = 5; i < 7; ++i) AddImage(requests[i], 630, 3, 2);
  AddImage(requests[8], 3, 2, 2);
  return requests;
}

void ExpectEqual(const Results& results, const Results& reference) {
  for (size_t i = 0; i < reference.size(); ++i) {
    for (const Completion& expected : reference[i]) {
      SCOPED_TRACE(fmt::format("request {}, choice {}", i, expected.choice));
      const Completion& actual = results[i].at(expected.choice);
      ASSERT_EQ(actual.finish->error, "");
      ASSERT_TRUE(actual.finish == expected.finish);
      ASSERT_TRUE(actual.trace == expected.trace);
      ASSERT_TRUE(actual.prompt_scores == expected.prompt_scores);
      ASSERT_TRUE(actual.tokens == expected.tokens);
    }
  }
}

// Equality would mean little for a model that always did the same.
void ExpectWholeAndVaried(const Results& results, const std::vector<Request>& requests,
                          int experts) {
  std::set<TokenId> tokens;
  std::set<ExpertId> used;
  for (size_t i = 0; i < requests.size(); ++i) {
    for (const Completion& choice : results[i]) {
      ASSERT_EQ(choice.tokens.size(), requests[i].stop.max_tokens);
      for (const ScoredToken& drawn : choice.tokens) tokens.insert(drawn.token);
      ASSERT_EQ(choice.trace.has_value(), requests[i].trace);
      if (!choice.trace) continue;
      EXPECT_EQ(choice.trace->rows(), requests[i].prompt.size() + choice.tokens.size() - 1);
      EXPECT_NO_THROW(CheckRoutes(*choice.trace, experts));
      for (ExpertId id : choice.trace->Flatten()) used.insert(id);
    }
  }
  EXPECT_GT(tokens.size(), 50);
  EXPECT_EQ(used.size(), experts);
}

void ExpectTheSettingsMattered(const std::string& settings, const EngineOptions& options,
                               const EngineStats& stats) {
  const auto has = [&](const char* drafts) { return settings.find(drafts) != std::string::npos; };
  if (!has("drafts=own")) {  // Whose count depends on the clock.
    EXPECT_EQ(stats.drafts.accepted > 0, has("drafts=right") || has("drafts=mixed"));
    EXPECT_EQ(stats.drafts.accepted < stats.drafts.proposed,
              has("drafts=wrong") || has("drafts=mixed"));
  }
  EXPECT_EQ(stats.sent_bytes[0] > 0, options.parallel.ranks > 1);
  EXPECT_EQ(stats.sent_bytes[1] > 0, options.parallel.two_stage && options.parallel.ranks > 3);
  EXPECT_EQ(stats.cached_tokens > 0, options.prefix_caching);
  // Drafts can get the first sequences through the tight pool before the last have started.
  const bool crowded = options.max_total_tokens == kTightPool && options.max_num_seqs > 1;
  if (!crowded || has("drafts=none")) {
    EXPECT_EQ(stats.preemptions > 0, crowded);
  }
}

// Rank 0 runs all the requests. Meanwhile each odd rank runs one, and the others stay idle.
Results RunOnRanks(const RankEngines& engines, const std::vector<Request>& requests,
                   const Results& reference) {
  Results results;
  OnEachRank(engines.size(), [&](int rank) {
    if (rank == 0) results = Complete(engines[0], requests);
    if (rank % 2 == 0) return;
    SCOPED_TRACE(fmt::format("rank {}", rank));
    ExpectEqual(Complete(engines[rank], {requests[rank / 2]}), {reference.at(rank / 2)});
  });
  return results;
}

// Gives `folder` a checkpoint for the config in `model`: the dummy weights, or with another `seed`
// others like them.
void WriteWeights(const std::filesystem::path& model, bool with_draft, uint64_t seed,
                  const std::filesystem::path& folder) {
  const WeightTable table =
      MakeTableOfShapes(*cpu::MakeDevice({.threads = 1}), ReadModelConfig(model, {}, with_draft));
  FloatTensors tensors;
  size_t next_slot = 0;
  for (const TensorEntry& entry : table.tensors) {
    if (entry.first_slot != next_slot || entry.transposed) continue;  // Another name of a slot.
    FloatTensor& tensor = tensors[entry.name] = {.shape = entry.shape};
    for (; next_slot < entry.first_slot + entry.slots; ++next_slot) {
      const Slot& slot = table.slots[next_slot];
      RandomValues values = slot.dummy;
      values.key += seed;
      for (size_t i = 0; i < slot.elements(); ++i) tensor.values.push_back(values.At(i));
    }
  }
  std::filesystem::create_directories(folder);
  WriteSafetensors(folder / "model.safetensors", tensors);
}

// To B and back to A. Under B, the prompts that are to come fill the cache.
void UpdateAndGoBack(Engine& engine, const std::vector<Request>& requests,
                     const Results& reference) {
  const std::filesystem::path& model = engine.info().options.model;
  engine.Control(control::Load{model / "B"});
  Request request = requests[1];
  request.stop.max_tokens = 1;  // The oracle has no drafts for B.
  EXPECT_NE(Complete(engine, {request})[0][0].tokens[0], reference[1][0].tokens[0]);
  engine.Control(control::Load{model / "A"});
}

// Mostly the request has some tokens by then, but it must not matter.
void ReleaseUnderARequest(Engine& engine, const Request& request,
                          const std::vector<Completion>& expected) {
  auto results = std::async(std::launch::async, [&] { return Complete(engine, {request}); });
  while (engine.Stats().generated_tokens == 0) std::this_thread::yield();
  constexpr control::Memory kAll = {.weights = true, .cache = true};
  engine.Control(control::Release{kAll});
  engine.Control(control::Restore{kAll});
  ExpectEqual(results.get(), {expected});
}

void Relive(const std::string& settings, Engine& engine, const std::vector<Request>& requests,
            const Results& reference) {
  const auto has = [&](const char* past) { return settings.find(past) != std::string::npos; };
  if (has("release")) ReleaseUnderARequest(engine, requests[1], reference[1]);
  if (has("update")) UpdateAndGoBack(engine, requests, reference);
}

class SameBitsTest : public BackendTest {
 protected:
  // Hundreds of engines would each announce themselves.
  static void SetUpTestSuite() { spdlog::set_level(spdlog::level::err); }

  // Ranks make a matrix twice as long, so only the model `spread` has those axes. The cache's type
  // has a say in the bits and so is no axis: the model `with_fp8_cache` has FP8, and the other
  // bf16.
  static void Check(const std::string& quantization, std::string_view with_fp8_cache,
                    int group_size = 0, std::string_view spread = "") {
    for (std::string_view config : {kSmallErnie, kSmallGlm}) {
      CheckModel(config, quantization, group_size, config == spread, config == with_fp8_cache);
    }
  }

  static void CheckModel(std::string_view config, const std::string& quantization, int group_size,
                         bool with_ranks, bool fp8_cache = false) {
    const DummyModel model(config);
    EngineOptions options = model.options();
    options.device = on_gpu() ? DeviceChoice::kCuda : DeviceChoice::kCpu;
    options.quantization = quantization;
    options.quant_group_size = group_size;
    options.fp8_cache = fp8_cache;
    options.int8_head = quantization == "w4a8" && config == kSmallGlm;
    const bool with_images = config == kSmallErnieVl;
    WriteWeights(options.model, /*with_draft=*/!with_images, 0, options.model / "A");
    WriteWeights(options.model, /*with_draft=*/!with_images, 1, options.model / "B");
    RunMatrix(options, with_ranks, with_images,
              /*seed=*/config.size() + quantization.size() + group_size);
  }

  static bool on_gpu() { return GetParam() == Backend::kCuda; }

 private:
  static void RunMatrix(EngineOptions options, bool with_ranks, bool with_images, uint64_t seed) {
    Oracle oracle;
    const std::vector<Axis> axes = Axes(on_gpu(), with_ranks, oracle);
    const std::vector<Request> requests = Workload(with_images);
    Results reference;
    int experts = 1;
    for (const Combination& combination : CoverPairs(axes, seed)) {
      std::string settings;
      for (size_t i = 0; i < axes.size(); ++i) {
        axes[i][combination[i]].apply(options);
        settings += " " + axes[i][combination[i]].name;
      }
      if (with_images) options.speculation.model_drafts = 0;  // That model has no draft layer.
      const RankEngines engines(LaidOut(options, experts));
      SCOPED_TRACE(engines[0].info().model_type + settings);
      Relive(settings, engines[0], requests, reference);
      const Results results = RunOnRanks(engines, requests, reference);
      if (reference.empty()) {
        reference = results;
        oracle.Learn(requests, reference);
        experts = engines[0].info().shape.experts;
        ExpectWholeAndVaried(reference, requests, experts);
      }
      ExpectEqual(results, reference);
      ExpectTheSettingsMattered(settings, options, engines[0].Stats());
    }
  }
};

TEST_P(SameBitsTest, Bf16) { Check("bf16", kSmallGlm); }
TEST_P(SameBitsTest, W4afp8ByRow) { Check("w4afp8", kSmallErnie, -1, kSmallErnie); }
TEST_P(SameBitsTest, W4afp8ByGroup) { Check("w4afp8", kSmallErnie, 128, kSmallGlm); }
TEST_P(SameBitsTest, Images) { CheckModel(kSmallErnieVl, "w4afp8", 128, /*with_ranks=*/true); }
TEST_P(SameBitsTest, BlockWiseFp8) { Check("block_wise_fp8", kSmallErnie); }
TEST_P(SameBitsTest, Wfp8afp8) { Check("wfp8afp8", kSmallGlm); }
TEST_P(SameBitsTest, W4a8) { Check("w4a8", kSmallErnie); }

// On the embedded model, whose tokenizer lets it have stop strings.
TEST_P(SameBitsTest, EveryEndingInsideARunOfAcceptedDrafts) {
  EngineOptions options{.model = "models/sums",
                        .device = on_gpu() ? DeviceChoice::kCuda : DeviceChoice::kCpu,
                        .max_model_len = 2 * kPageTokens,
                        .max_num_seqs = 8,
                        .threads = 1,
                        .record_routes = true};
  const auto plain = MakeEngine(options);
  std::vector<Request> requests;
  for (int n = 1; n <= 8; ++n) {
    const auto add = [&](int prompt_size) -> Request& {
      requests.push_back(SmallRequest(prompt_size, 1000, static_cast<int>(requests.size())));
      requests.back().sampling.seed = n;
      return requests.back();
    };
    add(*options.max_model_len - n);
    Request& until_eos = add(kPageTokens - 4);
    until_eos.stop = {.min_tokens = n};
    until_eos.sampling.logit_bias = {{plain->info().eos_tokens.at(0), 100}};
    add(kPageTokens - 4).stop.max_tokens = 20;
  }
  const Results uncut = Complete(*plain, requests);
  Oracle oracle;
  oracle.Learn(requests, uncut);
  for (size_t i = 2; i < requests.size(); i += 3) {
    const TokenId last = uncut[i][0].tokens.at(1 + i / 3).token;
    requests[i].stop.strings.emplace_back(plain->info().tokenizer->vocabulary().Bytes(last));
    requests[i].stop.skip_special_tokens = false;
  }
  const Results reference = Complete(*plain, requests);

  options.speculation = {
      .drafts = 5, .model_drafts = 5, .adaptive = false, .proposer = oracle.Spoiled(0)};
  const Results results = Complete(*MakeEngine(options), requests);
  ExpectEqual(results, reference);
  std::set<FinishReason> cut_runs;
  for (const auto& choices : results) {
    const int later_tokens = static_cast<int>(choices[0].tokens.size()) - 1;
    EXPECT_EQ(choices[0].drafts.steps, CeilDiv(later_tokens, 6));
    if (later_tokens % 6 > 1) cut_runs.insert(choices[0].finish->reason);
  }
  EXPECT_EQ(cut_runs,
            (std::set{FinishReason::kStopToken, FinishReason::kStopString, FinishReason::kLength}));
}

INSTANTIATE_TEST_SUITE_P(, SameBitsTest, EachBackend(), BackendName());

}  // namespace
}  // namespace waybill
