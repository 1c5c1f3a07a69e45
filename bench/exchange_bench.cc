// One rank's kernels of dispatch and combine, without the wire or the experts: 128 tokens on each
// of eight ranks, a hidden size of 7168, the top 8 of 256 experts, uniform routing, e4m3 rows.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <tuple>

#include "cuda/check.h"
#include "cuda/cuda_backend.h"
#include "cuda/step/scratch.h"
#include "parallel/placement.h"

namespace waybill::cuda {
namespace {

constexpr int kTokens = 128;
constexpr int kRanks = 8;

// What each hop last sent, by (hop, sender, receiver).
using Mail = std::map<std::tuple<int, int, int>, std::vector<std::byte>>;

// Lets the ranks run one after another, until every slab holds what its sender would have sent.
// Without mail it moves nothing, and the slabs stay so.
class MailWire final : public Wire {
 public:
  MailWire(int rank, Mail* mail) : rank_(rank), mail_(mail) {}

  bool recordable() const override { return mail_ == nullptr; }
  void Synchronize(cudaStream_t stream) override { Check(cudaStreamSynchronize(stream)); }
  void Stop() override {}

  void Hop(std::span<const Transfer> transfers, cudaStream_t stream) override {
    if (mail_ == nullptr) return;
    Synchronize(stream);
    for (const auto& [peer, send, receive] : transfers) {
      std::vector<std::byte>& sent = (*mail_)[{hops_, rank_, peer}];
      sent.resize(send.size());
      Check(cudaMemcpy(sent.data(), send.data(), send.size(), cudaMemcpyDefault));
      const std::vector<std::byte>& arrived = (*mail_)[{hops_, peer, rank_}];
      Check(cudaMemcpy(receive.data(), arrived.data(), arrived.size(), cudaMemcpyDefault));
    }
    Check(cudaDeviceSynchronize());
    ++hops_;
  }

 private:
  int rank_;
  Mail* mail_;
  int hops_ = 0;
};

class Rank {
 public:
  Rank(int rank, int stages) {
    shape_.exchange = PlanExchange(
        shape_, {}, {kRanks, stages == 1 ? kRanks : kRanks / 2, stages, kTokens}, rank);
    ArenaLayout measure;
    LayOutScratch(shape_, limits_, measure);
    arena_ = AllocateOnDevice(ArenaTag::kScratch, measure.size());
    ArenaLayout layout(arena_->data());
    scratch_ = LayOutScratch(shape_, limits_, layout);
    Upload(shape_.exchange.homes, scratch_.exchange.homes);
    Upload(std::vector<StepCounts>{{.rows = kTokens}}, scratch_.tables.step.counts);
    Upload(RandomRecords(rank), scratch_.records);
  }

  void Queue(Mail* mail, cudaStream_t stream, int layers = 1) const {
    MailWire wire(shape_.exchange.rank, mail);
    const std::vector<int> tokens(kRanks, kTokens);
    const Exchange::Layer layer = {
        .counts = scratch_.tables.step.counts,
        .own = {{scratch_.records, 0, kTokens, record_.bytes}, record_, shape_.top_k},
        .own_rows = kTokens,
        .rows = tokens,
        .matrices = shape_.exchange.held_experts};
    const Matrix gate_up = {{.inputs = shape_.hidden, .scheme = shape_.quantization.experts}};
    const ExpertRows rows = {scratch_.expert_input.For(gate_up, scratch_.expert_row_capacity),
                             scratch_.expert_counts, scratch_.places, scratch_.row_weights};
    for (int i = 0; i < layers; ++i) {
      Exchange exchange(shape_, scratch_.exchange, &wire,
                        reinterpret_cast<int*>(out_of_step_->data()), stream);
      exchange.Dispatch(layer, 0, rows);
      exchange.Combine(layer, 0, rows, scratch_.expert_output);
    }
  }

  // The rows that its experts got.
  int ExpertRowCount() const {
    std::vector<int> counts(shape_.exchange.held_experts);
    Check(cudaMemcpy(counts.data(), scratch_.expert_counts, counts.size() * sizeof(int),
                     cudaMemcpyDefault));
    return std::reduce(counts.begin(), counts.end());
  }

 private:
  template <class T>
  static void Upload(const std::vector<T>& values, T* to) {
    Check(cudaMemcpy(to, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  }

  std::vector<std::byte> RandomRecords(uint16_t rank) const {
    std::mt19937 random(rank);
    std::vector<ExpertId> experts(shape_.experts);
    std::iota(experts.begin(), experts.end(), 0);
    std::vector<std::byte> records(Product(kTokens, record_.bytes));
    for (size_t start = 0; start < records.size(); start += record_.bytes) {
      std::ranges::shuffle(experts, random);
      std::memcpy(&records[start + record_.experts], experts.data(),
                  shape_.top_k * sizeof(ExpertId));
      std::memcpy(&records[start + record_.source], &rank, sizeof(rank));
    }
    return records;
  }

  DecoderShape shape_ = {.vocabulary = 1,
                         .hidden = 7168,
                         .layers = 1,
                         .heads = 1,
                         .kv_heads = 1,
                         .head_dim = 64,
                         .moe_layers = 1,
                         .experts = 256,
                         .top_k = 8,
                         .expert_width = 2048,
                         .quantization = ParseQuantization("w4afp8")};
  StepLimits limits_ = {.rows = kTokens, .ranges = 1, .context = 1};
  RecordLayout record_{shape_.hidden, shape_.top_k, shape_.quantization.experts};
  std::unique_ptr<Arena> out_of_step_ = AllocatePinned(sizeof(int));
  std::unique_ptr<Arena> arena_;
  Scratch scratch_ = {};
};

void DispatchAndCombine(benchmark::State& state) {
  constexpr int kLayers = 50;
  if (const std::string obstacle = Probe().obstacle; !obstacle.empty()) {
    return state.SkipWithMessage(obstacle);
  }
  const auto stages = static_cast<int>(state.range(0));
  const Stream stream = MakeStream();
  std::vector<Rank> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(rank, stages);
  Mail mail;
  for (int pass = 0; pass <= stages; ++pass) {
    for (const Rank& rank : ranks) rank.Queue(&mail, stream.get());
  }

  Check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed));
  ranks.front().Queue(nullptr, stream.get(), kLayers);
  const GraphReplay graph = EndCapture(stream.get());
  while (state.KeepRunningBatch(kLayers)) {
    Check(cudaGraphLaunch(graph.get(), stream.get()));
    Check(cudaStreamSynchronize(stream.get()));
  }
  state.counters["expert_rows"] = ranks.front().ExpertRowCount();
}

BENCHMARK(DispatchAndCombine)
    ->ArgName("stages")
    ->DenseRange(1, 2)
    ->Iterations(5000)
    ->UseRealTime()
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace waybill::cuda
