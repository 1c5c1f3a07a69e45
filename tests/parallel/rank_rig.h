// Ranks as threads, each with a device and weights of its own.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "model/decoder.h"
#include "parallel/placement.h"
#include "support/backends.h"
#include "transports.h"

namespace waybill {

// Makes one rank's weights, and the pass that owns them.
using MakePass = std::function<Pass(Device&, const ModelConfig&)>;

// The whole decoder, from the folder's checkpoint or else with dummy weights.
inline MakePass WholeDecoder(const std::filesystem::path& folder = {}) {
  return [folder](Device& device, const ModelConfig& config) -> Pass {
    const auto decoder = std::make_shared<Decoder>(device, config);
    folder.empty() ? decoder->Randomize() : decoder->Load(folder);
    return [decoder](Operations& operations) { decoder->Forward(operations); };
  };
}

// Only the first layer's experts. `fill` gives each tensor's values, or none for zeros.
inline MakePass ExpertsAlone(
    const std::function<std::optional<Values>(const std::string&, const Slot&)>& fill) {
  return [fill](Device& device, const ModelConfig& config) -> Pass {
    const std::shared_ptr arena = device.Allocate(ArenaTag::kWeights, WeightBytes(device, config));
    ArenaLayout layout(arena->data());
    const DecoderWeights weights = LayOutWeights(device, config, layout);
    const WeightTable table = MakeWeightTable(config, weights);
    for (const TensorEntry& tensor : table.tensors) {
      const Slot& slot = table.slots[tensor.first_slot];
      const auto values = tensor.slots == 1 ? fill(tensor.name, slot) : std::nullopt;
      EXPECT_TRUE(!values || slot.Put(device, *values)) << tensor.name;
    }
    return [arena, weights](Operations& operations) {
      const auto& block = std::get<MoeBlock>(weights.layers.front().ffn);
      operations.Embed(weights.embedding);
      operations.Route(block);
      operations.RunExperts(block);
      operations.Combine(block);
      operations.Head(weights.head);
      operations.Sample();
    };
  };
}

// A new sequence of at most a page, with a draw for every row. With no rows, an idle step.
inline Step PromptStep(const DecoderShape& shape, int rows, int seed, int drafts = 0) {
  if (rows == 0) return {};
  Step step = {.ranges = {{.count = rows}}, .pages = {0, 1}, .drafts = drafts};
  for (int row = 0; row < rows; ++row) {
    step.tokens.push_back(static_cast<TokenId>(DeriveKey(seed, row) % shape.vocabulary));
    step.draws.push_back({.row = row});
    if (shape.draft_layers > 0) step.successors.push_back({.draw = row});
  }
  if (drafts > 0) step.proposals = {{.first_draw = rows - 1}};
  return step;
}

// All that one step gave one rank.
struct Outcome {
  std::vector<uint32_t> residual_bits;  // Without a draft layer.
  std::vector<uint32_t> logit_bits;
  std::vector<ExpertId> routes;
  std::vector<TokenId> drafts;

  bool operator==(const Outcome&) const = default;
};

class Rank {
 public:
  Rank(Backend backend, const ModelConfig& config, const MakePass& make_pass,
       Transport* transport = nullptr)
      : drafting_(config.shape.draft_layers > 0),
        device_(MakeDevice(backend)),
        cache_(device_->Allocate(ArenaTag::kCache, 2 * device_->PageBytes(config.shape))),
        executor_(device_->MakeExecutor(config.shape, {.rows = kPageTokens,
                                                       .ranges = 1,
                                                       .context = 2 * kPageTokens,
                                                       .draws = kPageTokens,
                                                       .drafts = drafting_ ? 3 : 0})) {
    if (transport != nullptr) executor_->Connect({.transport = transport});
    executor_->Bind(*cache_, make_pass(*device_, config));
  }

  Outcome Run(const Step& step) {
    const StepResult result = executor_->Run(step);
    for (const int stage : {0, 1}) sent_bytes_[stage] += result.sent_bytes[stage];
    if (step.tokens.empty()) return {};
    Outcome outcome = {.routes = {result.routes.begin(), result.routes.end()},
                       .drafts = {result.drafts.begin(), result.drafts.end()}};
    const auto add = [](const std::vector<float>& values, std::vector<uint32_t>& bits) {
      for (const float x : values) bits.push_back(std::bit_cast<uint32_t>(x));
    };
    if (!drafting_) add(executor_->ReadResidual(), outcome.residual_bits);
    add(executor_->ReadLogits(), outcome.logit_bits);
    if (step.drafts > 0) add(executor_->ReadDraftLogits(), outcome.logit_bits);
    return outcome;
  }

  Executor& executor() { return *executor_; }
  std::array<int64_t, 2> sent_bytes() const { return sent_bytes_; }

 private:
  bool drafting_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Arena> cache_;
  std::unique_ptr<Executor> executor_;
  std::array<int64_t, 2> sent_bytes_ = {};
};

// Sees what a rank has just received in the `hop`th hop of its steps, and may change it.
using Tamper = std::function<void(int rank, int hop, std::span<std::byte> received)>;

// Counts what is sent, and fills each slab with NaN before something arrives in it.
class Tap final : public Transport {
 public:
  Tap(std::unique_ptr<Transport> wire, int rank, Tamper tamper)
      : wire_(std::move(wire)), rank_(rank), tamper_(std::move(tamper)) {}

  // What went before, such as a back end's warm-up, is left alone.
  void BeginCounting(std::span<int64_t> bytes_by_peer) { bytes_by_peer_ = bytes_by_peer; }

  void Hop(std::span<const Transfer> transfers) override {
    for (const Transfer& transfer : transfers) std::ranges::fill(transfer.receive, std::byte{0xff});
    wire_->Hop(transfers);
    if (bytes_by_peer_.empty()) return;
    for (const Transfer& transfer : transfers) {
      bytes_by_peer_[transfer.peer] += std::ssize(transfer.send);
      if (tamper_) tamper_(rank_, hops_, transfer.receive);
    }
    ++hops_;
  }

  void Stop() override { wire_->Stop(); }

 private:
  std::unique_ptr<Transport> wire_;
  int rank_;
  Tamper tamper_;
  std::span<int64_t> bytes_by_peer_;
  int hops_ = 0;
};

struct Spread {
  Topology topology;
  Placement placement;  // The default, if empty.
  Wire wire = Wire::kThreads;
  Tamper tamper;
};

using GroupStep = std::vector<Step>;  // By rank.

struct GroupRun {
  // All are by rank.
  std::vector<std::string> errors;
  std::vector<std::vector<Outcome>> outcomes;
  std::vector<std::array<int64_t, 2>> reported_bytes;
  std::vector<std::vector<int64_t>> counted_bytes;  // By receiver.
};

inline Step WithLoads(Step step, const GroupStep& all) {
  for (const Step& other : all) {
    step.loads.push_back({static_cast<int32_t>(other.tokens.size()),
                          static_cast<int32_t>(other.proposals.size()), other.drafts});
  }
  return step;
}

inline GroupRun RunGroup(Backend backend, const ModelConfig& config, const MakePass& make_pass,
                         const Spread& spread, const std::vector<GroupStep>& steps) {
  const int ranks = spread.topology.ranks;
  const Placement placement =
      spread.placement.empty() ? DefaultPlacement(config.shape, ranks) : spread.placement;
  Transports wires = MakeTransports(spread.wire, ranks);
  GroupRun run;
  run.outcomes.resize(ranks);
  run.reported_bytes.resize(ranks);
  run.counted_bytes.resize(ranks, std::vector<int64_t>(ranks));
  run.errors = ErrorsOfRanks(ranks, [&](int index) {
    Tap tap(std::move(wires[index]), index, spread.tamper);
    ModelConfig own = config;
    own.shape.exchange = MakeExchangeShape(config.shape, placement, spread.topology, index);
    Rank rank(backend, own, make_pass, &tap);
    tap.BeginCounting(run.counted_bytes[index]);
    for (const GroupStep& step : steps) {
      run.outcomes[index].push_back(rank.Run(WithLoads(step[index], step)));
    }
    run.reported_bytes[index] = rank.sent_bytes();
  });
  return run;
}

}  // namespace waybill
