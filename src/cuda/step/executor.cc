#include "cuda/step/executor.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "cuda/attention/attention.h"
#include "cuda/check.h"
#include "cuda/memory.h"
#include "cuda/step/launcher.h"

namespace waybill::cuda {
namespace {

// Padding rows cost next to nothing, so few sizes do. Beyond the last, launches hide behind the
// work.
constexpr std::array kGraphRows = {1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512};

struct Graph {
  Bucket bucket;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> replay;
};

class HopperExecutor final : public Executor {
 public:
  HopperExecutor(const DecoderShape& shape, const StepLimits& limits, int multiprocessors,
                 bool graphs)
      : limits_(limits),
        wants_graphs_(graphs),
        stream_(MakeStream()),
        arena_(AllocateOnDevice(ArenaTag::kScratch, ScratchBytes(shape, limits))),
        context_{.shape = shape,
                 .scratch = LayOut(shape, limits, *arena_),
                 .multiprocessors = multiprocessors,
                 .stream = stream_.get()},
        staging_(shape, limits, context_.scratch.tables, multiprocessors) {
    const std::vector<float>& frequencies = shape.rope.frequencies;
    Check(cudaMemcpyAsync(context_.scratch.rope_frequencies, frequencies.data(),
                          frequencies.size() * sizeof(float), cudaMemcpyHostToDevice,
                          stream_.get()));
    Check(cudaStreamSynchronize(stream_.get()));
  }

  void Bind(const Arena& cache, Pass pass) override {
    context_.cache = cache.data();
    pass_ = std::move(pass);
    graphs_.clear();
    if (!wants_graphs_) return;
    for (const int rows : kGraphRows) {
      Capture({std::min(rows, limits_.rows), std::min(rows, limits_.draws)});
      if (rows >= limits_.rows) break;
    }
  }

  StepResult Run(const Step& step) override {
    last_ = {static_cast<int>(step.tokens.size()), static_cast<int>(step.draws.size())};
    const auto graph = std::ranges::find_if(graphs_, [&](const Graph& each) {
      return each.bucket.rows >= last_.rows && each.bucket.draws >= last_.draws;
    });
    if (graph == graphs_.end() && HasLongRange(step)) last_.attention_warpgroups = 2;
    const StepResult result = staging_.Write(step, last_);
    staging_.CopyPages(step, context_.cache, PageBytes(context_.shape), stream_.get());
    if (graph == graphs_.end()) {
      Queue(last_);
    } else {
      Check(cudaGraphLaunch(graph->replay.get(), stream_.get()));
    }
    Check(cudaStreamSynchronize(stream_.get()));
    return result;
  }

  std::vector<float> ReadLogits() override {
    return ReadRows(context_.scratch.logits, last_.draws, context_.shape.vocabulary,
                    [](int column) { return column; });
  }

  std::vector<float> ReadResidual() override {
    const int hidden = context_.shape.hidden;
    const auto arena = AllocateOnDevice(ArenaTag::kScratch,
                                        Product(last_.rows, PaddedWidth(hidden), sizeof(float)));
    auto* settled = reinterpret_cast<float*>(arena->data());
    Normalize(
        {.table = context_.scratch.tables.step, .residual = final_residual_, .settled = settled},
        last_.rows, stream_.get());
    Check(cudaStreamSynchronize(stream_.get()));
    return ReadRows(settled, last_.rows, hidden, ResidualIndex);
  }

 private:
  static Scratch LayOut(const DecoderShape& shape, const StepLimits& limits, const Arena& arena) {
    ArenaLayout layout(arena.data());
    return LayOutScratch(shape, limits, layout);
  }

  static std::vector<float> ReadRows(const float* rows, int count, int width,
                                     int (*index_of)(int)) {
    std::vector<float> padded(Product(count, PaddedWidth(width)));
    Check(cudaMemcpy(padded.data(), rows, padded.size() * sizeof(float), cudaMemcpyDeviceToHost));
    std::vector<float> values;
    for (size_t start = 0; start < padded.size(); start += PaddedWidth(width)) {
      for (int column = 0; column < width; ++column)
        values.push_back(padded[start + index_of(column)]);
    }
    return values;
  }

  bool HasLongRange(const Step& step) const {
    const int group = HeadsOf(context_.shape).group();
    return std::ranges::any_of(step.ranges, [&](const Range& range) {
      return range.count * group > kQueriesPerWarpgroup;
    });
  }

  void Queue(const Bucket& bucket) {
    staging_.Upload(bucket, stream_.get());
    Launcher launcher(context_, bucket);
    pass_(launcher);
    final_residual_ = launcher.residual();
    staging_.Download(bucket, stream_.get());
  }

  void Capture(const Bucket& bucket) {
    Check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed));
    Queue(bucket);
    cudaGraph_t recorded = nullptr;
    Check(cudaStreamEndCapture(stream_.get(), &recorded));
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
    cudaGraphExec_t replay = nullptr;
    Check(cudaGraphInstantiate(&replay, recorded));
    graphs_.push_back({bucket, Owned<cudaGraphExec_t, cudaGraphExecDestroy>(replay)});
    Check(cudaGraphUpload(replay, stream_.get()));
  }

  StepLimits limits_;
  bool wants_graphs_;
  Stream stream_;
  std::unique_ptr<Arena> arena_;
  StepContext context_;
  Staging staging_;
  Pass pass_;
  std::vector<Graph> graphs_;
  Bucket last_;              // The true sizes of the last step.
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
