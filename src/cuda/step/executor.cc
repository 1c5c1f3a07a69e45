#include "cuda/step/executor.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "cuda/check.h"
#include "cuda/memory.h"
#include "cuda/step/launcher.h"

namespace waybill::cuda {
namespace {

// Padding rows cost next to nothing, so few sizes do. Beyond the last, launches hide behind the
// work.
constexpr std::array kGraphRows = {1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512};

// 0 if there is none.
int GraphRowsFor(int rows) {
  const auto* size = std::ranges::lower_bound(kGraphRows, rows);
  return size != kGraphRows.end() ? *size : 0;
}

struct Graph {
  int size = 0;  // Of kGraphRows.
  int drafts = 0;
  int draws = 0;
  SentBytes sent_bytes = {};
  GraphReplay replay;
};

class HopperExecutor final : public Executor {
 public:
  HopperExecutor(const DecoderShape& shape, const StepLimits& limits, int multiprocessors,
                 bool graphs)
      : limits_(limits),
        wants_graphs_(graphs),
        stream_(MakeStream()),
        side_stream_(MakeStream()),
        event_(MakeEvent()),
        arena_(AllocateOnDevice(ArenaTag::kScratch, ScratchBytes(shape, limits))),
        context_{.shape = shape,
                 .scratch = LayOut(shape, limits, *arena_),
                 .multiprocessors = multiprocessors,
                 .stream = stream_.get(),
                 .side_stream = side_stream_.get(),
                 .event = event_.get()},
        staging_(shape, limits, context_.scratch.tables, multiprocessors) {
    WriteConstants();
  }

  void Connect(const Link& link) override {
    gpu_.Use();
    const ExchangeShape& shape = context_.shape.exchange;
    if (link.transport != nullptr) {
      wire_ = MakeHostWire(*link.transport);
      return;
    }
    wire_ = MakeNcclWire(link.address, shape.rank, shape.ranks);
    MakeExchange().WarmUp();
  }

  void Disconnect() override {
    if (wire_) wire_->Stop();
  }

  void Bind(const Arena& cache, Pass pass) override {
    gpu_.Use();
    context_.cache = cache.data();
    pass_ = std::move(pass);
    graphs_.clear();
    if (!wants_graphs_ || (wire_ && !wire_->recordable())) return;
    const int most_drafts = context_.shape.draft_layers > 0 ? limits_.drafts : 0;
    for (const int size : kGraphRows) {
      for (int drafts = 0; drafts <= most_drafts; ++drafts) Capture(size, drafts);
      if (size >= limits_.rows) break;
    }
  }

  void BindTower(TowerPass pass) override {
    tower_.emplace(context_.shape, context_.scratch.tower, context_.multiprocessors, stream_.get(),
                   std::move(pass));
  }

  StepResult Run(const Step& step) override {
    return RunWhile(step, [] {});
  }

  StepResult RunWhile(const Step& step, const std::function<void()>& meanwhile) override {
    gpu_.Use();
    own_ = {static_cast<int>(step.tokens.size()), static_cast<int>(step.proposals.size()),
            step.drafts};
    draws_ = static_cast<int>(step.draws.size());
    RankLoad most = own_;
    for (const RankLoad& load : step.loads) {
      most = {.rows = std::max(most.rows, load.rows), .drafts = std::max(most.drafts, load.drafts)};
    }
    const int size = GraphRowsFor(most.rows);
    const bool image_experts = NeedsImageExperts(step);
    // With an exchange the size is that of every rank's slabs, so no larger graph will do.
    const auto graph = std::ranges::find_if(graphs_, [&](const Graph& each) {
      return size > 0 && (wire_ ? each.size == size : each.size >= size) &&
             each.drafts == most.drafts && each.draws >= draws_ &&
             image_experts == NeedsImageExperts({});
    });
    const int warpgroups = graph == graphs_.end() && HasLongRange(step) ? 2 : 1;
    staging_.Write(step, warpgroups);
    staging_.CopyPages(step, context_.cache, PageBytes(context_.shape), stream_.get());
    for (const ImageRows& rows : step.images) tower_->Supply(rows, context_.scratch.residual);
    SentBytes sent_bytes;
    if (graph == graphs_.end()) {
      sent_bytes = Queue(ExactBucket(step, size, warpgroups, most.drafts));
    } else {
      Check(cudaGraphLaunch(graph->replay.get(), stream_.get()));
      sent_bytes = graph->sent_bytes;
    }
    meanwhile();
    if (wire_) {
      wire_->Synchronize(stream_.get());
    } else {
      Check(cudaStreamSynchronize(stream_.get()));
    }
    StepResult result = staging_.Read(step);
    result.sent_bytes = sent_bytes;
    return result;
  }

  void Release() override { arena_->Release(/*keep=*/false); }

  void Restore() override {
    arena_->Restore();
    WriteConstants();
  }

  std::vector<float> ReadLogits() override {
    return ReadRows(context_.scratch.logits, draws_, context_.shape.vocabulary);
  }

  std::vector<float> ReadDraftLogits() override {
    return ReadRows(context_.scratch.draft_logits, own_.proposals, context_.shape.vocabulary);
  }

  std::vector<float> ReadResidual() override {
    if (own_.rows == 0) return {};
    gpu_.Use();
    const int hidden = context_.shape.hidden;
    const auto arena = AllocateOnDevice(ArenaTag::kScratch,
                                        Product(own_.rows, PaddedWidth(hidden), sizeof(float)));
    auto* settled = reinterpret_cast<float*>(arena->data());
    Normalize(
        {.table = context_.scratch.tables.step, .residual = final_residual_, .settled = settled},
        own_.rows, stream_.get());
    Check(cudaStreamSynchronize(stream_.get()));
    return ReadRows(settled, own_.rows, hidden, ResidualIndex);
  }

 private:
  static Scratch LayOut(const DecoderShape& shape, const StepLimits& limits, const Arena& arena) {
    ArenaLayout layout(arena.data());
    return LayOutScratch(shape, limits, layout);
  }

  void WriteConstants() {
    gpu_.Use();
    const auto write = [&](auto* to, const auto& values) {
      Check(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(*to), cudaMemcpyHostToDevice,
                            stream_.get()));
    };
    write(context_.scratch.turns.frequencies, context_.shape.rope.frequencies);
    if (context_.shape.exchange.ranks > 1) {
      write(context_.scratch.exchange.homes, context_.shape.exchange.homes);
    }
    Check(cudaStreamSynchronize(stream_.get()));
  }

  std::vector<float> ReadRows(const float* rows, int count, int width,
                              int (*index_of)(int) = nullptr) const {
    gpu_.Use();
    std::vector<float> padded(Product(count, PaddedWidth(width)));
    Check(cudaMemcpy(padded.data(), rows, padded.size() * sizeof(float), cudaMemcpyDeviceToHost));
    std::vector<float> values;
    for (size_t start = 0; start < padded.size(); start += PaddedWidth(width)) {
      for (int column = 0; column < width; ++column) {
        values.push_back(padded[start + (index_of != nullptr ? index_of(column) : column)]);
      }
    }
    return values;
  }

  bool HasLongRange(const Step& step) const {
    const int group = HeadsOf(context_.shape).group();
    return std::ranges::any_of(step.ranges, [&](const Range& range) {
      return range.count * group > kQueriesPerWarpgroup;
    });
  }

  // Graphs are made for a step without image tokens, and leave those experts out unless other ranks
  // may send rows for them.
  bool NeedsImageExperts(const Step& step) const {
    const DecoderShape& shape = context_.shape;
    if (shape.expert_groups() == 1) return false;
    return shape.exchange.ranks > 1 || std::ranges::any_of(step.tokens, [&](TokenId token) {
             return shape.GroupOf(token) == 1;
           });
  }

  // Where a peer may be replaying a graph of `size`, slabs are sized for that.
  Bucket ExactBucket(const Step& step, int size, int warpgroups, int drafts) const {
    Bucket bucket = {.rows = std::max(own_.rows, 1),
                     .draws = draws_,
                     .attention_warpgroups = warpgroups,
                     .splits_attention = staging_.splits_attention(),
                     .proposals = std::max(own_.proposals, 1),
                     .drafts = drafts,
                     .image_experts = NeedsImageExperts(step)};
    for (const RankLoad& load : step.loads) {
      bucket.rank_rows.push_back(size > 0 ? size : load.rows);
      bucket.rank_proposals.push_back(size > 0 ? size : load.proposals);
    }
    return bucket;
  }

  Exchange MakeExchange() const {
    return {context_.shape, context_.scratch.exchange, wire_.get(), staging_.out_of_step(),
            stream_.get()};
  }

  SentBytes Queue(const Bucket& bucket) {
    staging_.Upload(bucket, stream_.get());
    Exchange exchange = MakeExchange();
    Launcher launcher(context_, bucket, context_.shape.exchange.ranks > 1 ? &exchange : nullptr);
    pass_(launcher);
    final_residual_ = launcher.residual();
    staging_.Download(bucket, stream_.get());
    return exchange.sent_bytes();
  }

  void Capture(int size, int drafts) {
    const std::vector<int> each(context_.shape.exchange.ranks, size);
    const Bucket bucket = {.rows = std::min(size, limits_.rows),
                           .draws = std::min(size, limits_.draws),
                           .proposals = std::min({size, limits_.rows, limits_.ranges}),
                           .drafts = drafts,
                           .image_experts = NeedsImageExperts({}),
                           .rank_rows = each,
                           .rank_proposals = each};
    Check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed));
    const SentBytes sent_bytes = Queue(bucket);
    graphs_.push_back({size, drafts, bucket.draws, sent_bytes, EndCapture(stream_.get())});
  }

  CurrentGpu gpu_;
  StepLimits limits_;
  bool wants_graphs_;
  Stream stream_;
  Stream side_stream_;
  Event event_;
  std::unique_ptr<Arena> arena_;
  StepContext context_;
  Staging staging_;
  Pass pass_;
  std::optional<Tower> tower_;
  std::unique_ptr<Wire> wire_;
  std::vector<Graph> graphs_;
  RankLoad own_;  // With `draws_`, the true sizes of the last step.
  int draws_ = 0;
  Residual final_residual_;  // The same for every bucket.
};

}  // namespace

size_t ScratchBytes(const DecoderShape& shape, const StepLimits& limits) {
  ArenaLayout measure;
  LayOutScratch(shape, limits, measure);
  return measure.size();
}

std::unique_ptr<Executor> MakeExecutor(const DecoderShape& shape, const StepLimits& limits,
                                       int multiprocessors, bool graphs) {
  return std::make_unique<HopperExecutor>(shape, limits, multiprocessors, graphs);
}

}  // namespace waybill::cuda
