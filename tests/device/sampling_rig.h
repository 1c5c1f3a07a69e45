// A decoder of nothing but a head, crafted so that its rows of logits are the ones a test gives.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "device/arena_layout.h"
#include "device/device.h"

namespace waybill {

// A draw with its lists. The slices and the kept set's number in `draw` are filled in for it.
struct DrawRequest {
  Draw draw;
  std::vector<LogitEdit> edits;
  int tops = 0;
  std::vector<TokenId> probes;
  bool kept_set = false;
};

struct DrawOutcome {
  TokenId token = kNoToken;
  float logprob = 0;
  int rank = 0;
  std::vector<TokenLogprob> tops;
  std::vector<float> probes;
  std::vector<uint32_t> kept_set;

  bool Keeps(TokenId id) const { return (kept_set[id / 32] >> id % 32 & 1) != 0; }
};

class SamplingRig {
 public:
  static constexpr int kMaxDraws = 256;

  // Up to 32 rows of equal length. Each value is rounded to 16 bits and then divided by three,
  // which fills the mantissa but keeps ties. One beyond 1e38 overflows to infinity. An empty row,
  // which cannot be the first, gives NaN throughout.
  SamplingRig(Device& device, const std::vector<std::vector<float>>& rows)
      : vocabulary_(static_cast<int>(rows[0].size())), rows_(static_cast<int>(rows.size())) {
    const DecoderShape shape = {.vocabulary = vocabulary_,
                                .hidden = kHidden,
                                .layers = 1,
                                .heads = 2,
                                .kv_heads = 1,
                                .head_dim = 64,
                                .dense_width = kHidden,
                                .rope = {.frequencies = std::vector<float>(32, 1.0f)},
                                .norm_epsilon = 0,
                                .logit_divisor = 3};
    LoadWeights(device, rows);
    cache_ = device.Allocate(ArenaTag::kCache, device.PageBytes(shape));
    executor_ = device.MakeExecutor(shape, {.rows = kMaxDraws,
                                            .ranges = 1,
                                            .context = kPageTokens,
                                            .draws = kMaxDraws,
                                            .edits = 1 << 14,
                                            .probes = 1 << 14,
                                            .tops = 1 << 17});
    executor_->Bind(*cache_, [table = table_, head = head_](Operations& operations) {
      operations.Embed(table);
      operations.Head(head);
      operations.Sample();
    });
    ReadRows();
  }

  int vocabulary() const { return vocabulary_; }
  int rows() const { return rows_; }
  const std::vector<float>& logits(int row) const { return logits_[row]; }
  std::vector<float> ReadLastLogits() { return executor_->ReadLogits(); }

  // All in one step.
  std::vector<DrawOutcome> Run(const std::vector<DrawRequest>& requests) {
    const Step step = MakeStep(requests);
    const StepResult result = executor_->Run(step);
    const int words = KeptSetWords(vocabulary_);
    std::vector<DrawOutcome> outcomes;
    for (size_t i = 0; i < requests.size(); ++i) {
      const Draw& draw = step.draws[i];
      const Slice set = draw.kept_set < 0 ? Slice{} : Slice{draw.kept_set * words, words};
      outcomes.push_back({result.draws[i].token, result.draws[i].logprob, result.draws[i].rank,
                          Copy(result.tops, draw.tops), Copy(result.probes, draw.probes),
                          Copy(result.kept_sets, set)});
    }
    return outcomes;
  }

 private:
  static constexpr int kHidden = 128;

  template <class T>
  static std::vector<T> Copy(std::span<const T> list, Slice slice) {
    const std::span<const T> part = list.subspan(slice.first, slice.count);
    return {part.begin(), part.end()};
  }

  template <class T>
  static Slice Append(std::vector<T>& list, const std::vector<T>& more) {
    const Slice slice = {static_cast<int>(list.size()), static_cast<int>(more.size())};
    list.insert(list.end(), more.begin(), more.end());
    return slice;
  }

  // Token r's embedding is 8 in columns 2r and 2r + 1, so its root mean square is exactly 1. Those
  // columns of the head hold an eighth of row r's high and low halves.
  void LoadWeights(Device& device, const std::vector<std::vector<float>>& rows) {
    const MatrixShape shape = {.part_outputs = {vocabulary_}, .inputs = kHidden};
    const auto lay_out = [&](ArenaLayout layout) {
      table_ = {shape, layout.TakeBytes(device.PackedBytes(shape))};
      head_.weights = {shape, layout.TakeBytes(device.PackedBytes(shape))};
      head_.norm = {kHidden, layout.Take<float>(kHidden)};
      return layout.size();
    };
    weights_ = device.Allocate(ArenaTag::kWeights, lay_out(ArenaLayout()));
    lay_out(ArenaLayout(weights_->data()));

    std::vector<uint16_t> table(Product(vocabulary_, kHidden));
    std::vector<uint16_t> head(table.size());
    for (size_t r = 0; r < rows.size(); ++r) {
      if (rows[r].empty()) continue;
      table[r * kHidden + 2 * r] = table[r * kHidden + 2 * r + 1] = ToBf16(8).bits;
      for (size_t token = 0; token < rows[r].size(); ++token) {
        const float value = rows[r][token];
        const float eighth = std::abs(value) > 1e38f ? value : value / 8;
        head[token * kHidden + 2 * r] = ToBf16(eighth).bits;
        head[token * kHidden + 2 * r + 1] = ToBf16(eighth - RoundToBf16(eighth)).bits;
      }
    }
    const std::vector<float> ones(kHidden, 1.0f);
    if (!device.Put(table_, 0, 0, HostValues{DType::kBf16, table.data()}) ||
        !device.Put(head_.weights, 0, 0, HostValues{DType::kBf16, head.data()}) ||
        !device.Put(head_.norm, 0, kHidden, HostValues{DType::kF32, ones.data()})) {
      throw std::invalid_argument("the device refused the rig's weights");
    }
  }

  void ReadRows() {
    std::vector<DrawRequest> requests(rows_);
    for (int row = 0; row < rows_; ++row) requests[row].draw.row = row;
    Run(requests);
    const std::vector<float> all = ReadLastLogits();
    for (int row = 0; row < rows_; ++row) {
      logits_.push_back(Copy<float>(all, {row * vocabulary_, vocabulary_}));
    }
  }

  Step MakeStep(const std::vector<DrawRequest>& requests) const {
    Step step = {.ranges = {{.count = rows_}}, .tokens = std::vector<TokenId>(rows_), .pages = {0}};
    std::iota(step.tokens.begin(), step.tokens.end(), 0);
    int tops = 0;
    int kept_sets = 0;
    for (const DrawRequest& request : requests) {
      Draw& draw = step.draws.emplace_back(request.draw);
      draw.edits = Append(step.edits, request.edits);
      draw.probes = Append(step.probes, request.probes);
      draw.tops = {tops, request.tops};
      tops += request.tops;
      draw.kept_set = request.kept_set ? kept_sets++ : -1;
    }
    return step;
  }

  int vocabulary_;
  int rows_;
  Matrix table_;
  HeadBlock head_;
  std::unique_ptr<Arena> weights_;
  std::unique_ptr<Arena> cache_;
  std::unique_ptr<Executor> executor_;
  std::vector<std::vector<float>> logits_;
};

}  // namespace waybill
