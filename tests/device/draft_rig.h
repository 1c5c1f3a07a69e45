// A decoder with a draft layer, beside the same one without, and the draft's plain formula.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "rig.h"

namespace waybill {

// How much of a draft layer lies between its join and its head.
enum class DraftLayer : uint8_t { kNothing, kAttention, kDense, kMoe };

struct DraftSetup {
  DraftLayer layer = DraftLayer::kDense;
  Quantization quantization;
  Scheme head;
  bool normed_states = true;
};

class DraftRig {
 public:
  static constexpr int kVocabulary = 301;
  static constexpr int kHidden = 200;
  static constexpr TokenId kNanToken = kVocabulary - 1;
  static constexpr StepLimits kLimits = {.rows = 1280,
                                         .ranges = 80,
                                         .context = 256,
                                         .draws = 480,
                                         .edits = 1920,
                                         .drafts = kMaxDrafts};
  static constexpr int kPages = 2 * kLimits.ranges;

  // Every slot of every page starts as NaN, in both layers.
  DraftRig(Device& device, const DraftSetup& setup)
      : layer_(setup.layer), rig_(device, MakeShape(setup.quantization)) {
    rig_.Poison(kNanToken);
    MakeWeights(setup);
    DecoderShape shape = rig_.shape();
    alone_ = Start(device, shape, [this](Operations& operations) { RunTarget(operations); });
    shape.draft_layers = 1;
    drafting_ = Start(device, shape, [this](Operations& operations) {
      RunTarget(operations);
      RunDrafts(operations);
    });
    PoisonPages();
  }

  Executor& drafting() const { return *drafting_.executor; }
  // Its residual is the state that the draft layer takes.
  Executor& alone() const { return *alone_.executor; }

  Row Join(const Row& state, TokenId token, bool chained) const {
    return rig_.plain().Join(chained ? own_join_ : target_join_, state, token);
  }

  // The residual after the draft layer, for the last of a sequence's joined rows.
  Row RunLayer(const Rows& slots) const {
    const PlainFormulas& plain = rig_.plain();
    Row row = slots.back();
    const auto add = [&](const Row& more) {
      std::ranges::transform(row, more, row.begin(), std::plus());
    };
    const int last = static_cast<int>(slots.size()) - 1;
    if (layer_ != DraftLayer::kNothing) add(plain.Attend(attention_, slots, {&last, 1})[0]);
    if (layer_ == DraftLayer::kDense) add(plain.FeedForward(dense_, row));
    if (layer_ == DraftLayer::kMoe) {
      add(plain.RunExperts(moe_, row, plain.Route(moe_, row).experts));
    }
    return row;
  }

  Row Logits(const Row& residual) const { return rig_.plain().Logits(head_, residual); }

 private:
  struct Running {
    std::unique_ptr<Arena> cache;
    std::unique_ptr<Executor> executor;
  };

  static DecoderShape MakeShape(const Quantization& quantization) {
    DecoderShape shape = WithHeads(SmallShape(kHidden, quantization), 4, 2, 64, 32);
    shape.vocabulary = kVocabulary;
    shape.layers = 1;
    shape.logit_divisor = 0.5f;
    return WithExperts(shape, 4, 2, 48, 136);
  }

  static Running Start(Device& device, const DecoderShape& shape, Pass pass) {
    StepLimits limits = kLimits;
    limits.drafts *= shape.draft_layers;
    Running running = {device.Allocate(ArenaTag::kCache, (kPages + 2) * device.PageBytes(shape)),
                       device.MakeExecutor(shape, limits)};
    running.executor->Bind(*running.cache, std::move(pass));
    return running;
  }

  void MakeWeights(const DraftSetup& setup) {
    TestWeights& weights = rig_.weights();
    MatrixShape table = {.part_outputs = {kVocabulary}, .inputs = kHidden};
    target_attention_ = rig_.MakeAttention(false, false);
    target_moe_ = rig_.MakeMoe({}, 0);
    target_head_ = {weights.MakeNorm(kHidden), weights.MakeMatrix(table)};

    attention_ = rig_.MakeAttention(true, true);
    attention_.layer = 1;
    attention_.first_key = 1;
    dense_ = {weights.MakeNorm(kHidden),
              weights.MakeMlp(kHidden, 136, setup.quantization.dense, false)};
    moe_ = rig_.MakeMoe({.gate = Gate::kSigmoid}, 72);
    moe_.moe_layer = kUnrecorded;
    // Its routes cannot be read, so no rounding may be able to change them.
    constexpr float kBias[] = {0, 2, 0, 4};
    moe_.router.bias = weights.MakeVector(4, 0, 0);
    weights.Store(moe_.router.bias, HostValues{DType::kF32, kBias});
    table.scheme = setup.head;
    head_ = {weights.MakeNorm(kHidden), weights.MakeMatrix(table)};

    own_join_ = target_join_ = {
        .embedding = rig_.embedding(),
        .embedding_norm = weights.MakeNorm(kHidden),
        .hidden_norm = weights.MakeNorm(kHidden),
        .projection = {weights.MakeMatrix({.part_outputs = {kHidden}, .inputs = 2 * kHidden})}};
    if (!setup.normed_states) return;
    target_join_.state_norm = target_head_.norm;
    own_join_.state_norm = head_.norm;
  }

  void RunTarget(Operations& operations) const {
    operations.Embed(rig_.embedding());
    operations.Attend(target_attention_);
    RunMoe(operations, target_moe_);
    operations.Head(target_head_);
    operations.Sample();
  }

  void RunDrafts(Operations& operations) const {
    operations.JoinSuccessors(target_join_);
    operations.WriteCache(attention_);
    for (int draft = 0; draft < operations.drafts(); ++draft) {
      operations.JoinProposals(own_join_, draft);
      if (layer_ != DraftLayer::kNothing) operations.Attend(attention_);
      if (layer_ == DraftLayer::kDense) operations.FeedForward(dense_);
      if (layer_ == DraftLayer::kMoe) RunMoe(operations, moe_);
      operations.Head(head_);
      operations.Sample();
    }
  }

  // They are copies of a sequence's second page, as the draft layer writes no slot 0 in its first.
  void PoisonPages() const {
    const auto run = [&](int first, int count, std::vector<PageCopy> copies) {
      drafting().Run({.copies = std::move(copies),
                      .ranges = {{first, count}},
                      .tokens = std::vector(count, kNanToken),
                      .pages = {kPages, kPages + 1, kPages},
                      .successors = std::vector(count, Successor{kNanToken})});
    };
    run(kPageTokens - 1, kPageTokens + 1, {});
    std::vector<PageCopy> copies;
    for (PageId page = 0; page < kPages; ++page) {
      copies.push_back({kPages + 1, page});
      if (std::ssize(copies) == kLimits.ranges) run(0, 1, std::exchange(copies, {}));
    }
  }

  DraftLayer layer_;
  Rig rig_;
  AttentionBlock target_attention_, attention_;
  MoeBlock target_moe_, moe_;
  DenseBlock dense_;
  HeadBlock target_head_, head_;
  JoinBlock target_join_, own_join_;
  Running alone_, drafting_;
};

}  // namespace waybill
