#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "draft_rig.h"
#include "sampling_reference.h"
#include "scheme_fixture.h"
#include "tolerances.h"

namespace waybill {
namespace {

constexpr int kVocabulary = DraftRig::kVocabulary;
constexpr int kPagesEach = 3;

// Drafts and their verification cross the ends of pages at every offset.
const std::vector<int> kPromptLengths = {1, 2, 54, 57, 59, 60, 61, 62, 63, 64, 65, 125};

// What a step asks of one sequence.
struct Turn {
  int verified = 0;
  int rejected_at = 0;  // The only draft that differs from the draw before it, if < verified.
  bool proposes = true;
  int held_back = 0;  // Known tokens that wait for a later step. If any do, there is no draw.
};

// Plays the scheduler, and holds every result to the formula or to the decoder without drafts.
class Drafting {
 public:
  Drafting(Device& device, const DraftSetup& setup, const std::vector<int>& prompt_lengths)
      : rig_(device, setup) {
    for (const int length : prompt_lengths) {
      sequences_.push_back({RandomTokens(length, DraftRig::kNanToken, sequences_.size())});
    }
  }

  // Runs one step, once for each count of drafts up to `drafts`, and commits it.
  void Advance(int drafts, const std::function<Turn(int)>& turn_of) {
    SCOPED_TRACE(fmt::format("step {}", steps_++));
    Step step;
    turns_.clear();
    for (int i = 0; i < std::ssize(sequences_); ++i) {
      AddRange(i, turns_.emplace_back(turn_of(i)), drafts, step);
    }
    const Target target = RunAlone(step);
    Commit(step, target);
    std::vector<Rows> chains;
    chains.reserve(step.proposals.size());
    for (const Proposal& proposal : step.proposals) {
      chains.push_back(sequences_[proposal.range].slots);
    }
    std::vector<std::vector<TokenId>> drafted(chains.size());
    for (step.drafts = std::min(drafts, 1); step.drafts <= drafts; ++step.drafts) {
      SCOPED_TRACE(fmt::format("{} drafts", step.drafts));
      const StepResult result = rig_.drafting().Run(step);
      ASSERT_TRUE(Observe(rig_.drafting(), result) == target) << "drafting changed the target";
      ASSERT_EQ(result.drafts.size(), chains.size() * step.drafts);
      if (drafts > 0) CheckLastDrafts(step, result.drafts, chains, drafted);
    }
  }

  // The prompts, the longest in two chunks, then verification of every length and outcome.
  void Play(int drafts) {
    const int last = static_cast<int>(sequences_.size()) - 1;
    Advance(drafts, [&](int i) { return Turn{.held_back = i == last ? 61 : 0}; });
    for (int round = 0; round < 3; ++round) {
      Advance(round == 1 ? 0 : drafts, [&](int i) {
        const int verified = (i + 2 * round) % (kMaxDrafts + 1);
        const int rejected_at = (i / 2 + round) % 2 == 0 ? verified : i / 3 % (verified + 1);
        return i == 4 + round ? Turn{.proposes = false} : Turn{verified, rejected_at};
      });
    }
  }

  const Rows& logits() const { return logits_; }
  std::string Compare(const Tolerance& tolerance) const {
    return Mismatch(logits_, expected_, tolerance, labels_);
  }

 private:
  struct Sequence {
    std::vector<TokenId> tokens;
    Rows slots = {Row(DraftRig::kHidden)};  // The joined rows, after the one that is never used.
    int accepted_draw = 0;                  // In the last step.

    int computed() const { return static_cast<int>(slots.size()) - 1; }
  };

  struct Target {
    std::vector<TokenId> tokens;
    std::vector<float> logits;
    std::vector<ExpertId> routes;

    bool operator==(const Target&) const = default;
  };

  static Target Observe(Executor& executor, const StepResult& result) {
    Target target = {.routes = {result.routes.begin(), result.routes.end()}};
    for (const DrawResult& draw : result.draws) target.tokens.push_back(draw.token);
    target.logits = executor.ReadLogits();
    return target;
  }

  // Neighbouring draws differ in every setting, so that a copy of the wrong one shows.
  static void AddDraw(int sequence, int row, int position, Step& step) {
    const int kind = (sequence + position) % 4;
    const int first_edit = static_cast<int>(step.edits.size());
    step.edits.push_back({DraftRig::kNanToken, 1, kForbidden});
    step.edits.push_back({position, 1.3f, 5});
    step.draws.push_back({.row = row,
                          .noise_key = NoiseKey(7, sequence, position + 1),
                          .temperature = 0.8f * static_cast<float>(kind),
                          .top_k = kind == 1 ? 3 : 0,
                          .top_p = kind == 2 ? 0.4f : 1,
                          .min_p = kind == 3 ? 0.4f : 0,
                          .edits = {first_edit, 2}});
  }

  void AddRange(int index, const Turn& turn, int drafts, Step& step) const {
    const Sequence& sequence = sequences_[index];
    const int known = static_cast<int>(sequence.tokens.size());
    const int end = known + turn.verified - turn.held_back;
    const bool proposes = drafts > 0 && turn.proposes && turn.held_back == 0;
    step.ranges.push_back(
        {sequence.computed(), end - sequence.computed(), static_cast<int>(step.pages.size())});
    for (int page = 0; page < CeilDiv(end + (proposes ? drafts : 1), kPageTokens); ++page) {
      step.pages.push_back((index * kPagesEach + page) * 7 % DraftRig::kPages);
    }
    if (proposes) {
      step.proposals.push_back(
          {index, static_cast<int>(step.draws.size()), turn.verified, NoiseStream(7, index)});
    }
    for (int position = sequence.computed(); position < end; ++position) {
      if (position + 1 < known) {
        step.successors.push_back({.token = sequence.tokens[position + 1]});
      } else {
        step.successors.push_back({.draw = static_cast<int>(step.draws.size())});
        AddDraw(index, static_cast<int>(step.tokens.size()), position, step);
      }
      step.tokens.push_back(position < known ? sequence.tokens[position] : 0);
    }
  }

  // Also fills in the drafts to verify, each from a run with those before it.
  Target RunAlone(Step& step) const {
    for (int draft = 0;; ++draft) {
      const Step plain = {.ranges = step.ranges,
                          .tokens = step.tokens,
                          .pages = step.pages,
                          .draws = step.draws,
                          .edits = step.edits};
      Target target = Observe(rig_.alone(), rig_.alone().Run(plain));
      if (draft == std::ranges::max(turns_, {}, &Turn::verified).verified) return target;
      for (int i = 0, end = 0; i < std::ssize(turns_); ++i) {
        end += step.ranges[i].count;
        if (draft >= turns_[i].verified) continue;
        const int row = end - turns_[i].verified + draft;
        const TokenId drawn = target.tokens[step.successors[row - 1].draw];
        step.tokens[row] = (drawn + (draft == turns_[i].rejected_at ? 1 : 0)) % DraftRig::kNanToken;
      }
    }
  }

  void Commit(const Step& step, const Target& target) {
    const Rows states = Split(rig_.alone().ReadResidual(), DraftRig::kHidden);
    for (int i = 0, first = 0; i < std::ssize(turns_); first += step.ranges[i++].count) {
      Sequence& sequence = sequences_[i];
      const int kept = step.ranges[i].count - turns_[i].verified + turns_[i].rejected_at;
      for (int row = first; row < first + kept; ++row) {
        sequence.accepted_draw = step.successors[row].draw;
        if (sequence.accepted_draw >= 0) {
          sequence.tokens.push_back(target.tokens[sequence.accepted_draw]);
        }
        const TokenId next = sequence.tokens[sequence.slots.size()];
        sequence.slots.push_back(rig_.Join(states[row], next, /*chained=*/false));
      }
    }
  }

  void CheckLastDrafts(const Step& step, std::span<const TokenId> drafts, std::vector<Rows>& chains,
                       std::vector<std::vector<TokenId>>& drafted) {
    const Rows logits = Split(rig_.drafting().ReadDraftLogits(), kVocabulary);
    ASSERT_EQ(logits.size(), chains.size());
    for (size_t i = 0; i < chains.size(); ++i) {
      const int index = step.proposals[i].range;
      const Row residual = rig_.RunLayer(chains[i]);
      logits_.push_back(logits[i]);
      expected_.push_back(rig_.Logits(residual));
      labels_.push_back(fmt::format("step {}, sequence {}, draft {} in slot {}", steps_ - 1, index,
                                    step.drafts - 1, chains[i].size() - 1));
      SCOPED_TRACE(labels_.back());

      const std::span<const TokenId> own = drafts.subspan(i * step.drafts, step.drafts);
      ASSERT_TRUE(own.back() >= 0 && own.back() < kVocabulary) << own.back();
      drafted[i].push_back(own.back());
      EXPECT_TRUE(std::ranges::equal(own, drafted[i])) << "more drafts changed the earlier ones";

      Draw draw = step.draws[sequences_[index].accepted_draw];
      draw.noise_key = NoiseKey(7, index, static_cast<int>(chains[i].size()));
      const auto edits = step.edits.begin() + draw.edits.first;
      SortedSoftmax drawn(
          Edited({logits[i].begin(), logits[i].end()}, {edits, edits + draw.edits.count}),
          draw.temperature);
      drawn.KeepOnly(drawn.CountKept(draw, 0));
      CheckToken(draw, own.back(), drawn);
      chains[i].push_back(rig_.Join(residual, own.back(), /*chained=*/true));
    }
  }

  DraftRig rig_;
  std::vector<Sequence> sequences_;
  std::vector<Turn> turns_;
  int steps_ = 0;
  Rows logits_, expected_;  // Of every draft so far.
  std::vector<std::string> labels_;
};

class DraftTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, DraftTest, EachBackend(), BackendName());

TEST_P(DraftTest, JoinsTheLastAcceptedRowWithOrWithoutAStateNorm) {
  for (const bool normed : {true, false}) {
    Drafting drafting(device(), {.layer = DraftLayer::kNothing, .normed_states = normed},
                      kPromptLengths);
    drafting.Play(2);
    EXPECT_EQ(drafting.Compare(MlpTolerance(backend(), {})), "") << "normed: " << normed;
  }
}

TEST_P(DraftTest, ChainsDraftsThroughADenseLayer) {
  Drafting drafting(device(), {.layer = DraftLayer::kDense}, kPromptLengths);
  drafting.Play(kMaxDrafts);
  EXPECT_EQ(drafting.Compare(kDraftChainTolerance), "");
}

TEST_P(DraftTest, ChainsDraftsThroughExpertsThatNoRouteShows) {
  Drafting drafting(device(), {.layer = DraftLayer::kMoe}, kPromptLengths);
  drafting.Play(kMaxDrafts);
  EXPECT_EQ(drafting.Compare(kDraftChainTolerance), "");
}

TEST_P(DraftTest, GraphsThreadsAndTheBatchChangeNoBit) {
  const auto logits = [](Device& device, int sequences) {
    const Quantization quantization = ParseQuantization("w4afp8");
    Drafting drafting(device, {DraftLayer::kMoe, quantization, quantization.dense},
                      std::vector(sequences, 9));
    drafting.Advance(0, [](int /*i*/) { return Turn{}; });
    drafting.Advance(3, [](int i) { return Turn{3, (i + 1) % 4}; });
    return Rows(drafting.logits().end() - sequences, drafting.logits().end());
  };
  const Rows batch = logits(device(), 50);
  const std::unique_ptr<Device> other = backend() == Backend::kCuda
                                            ? cuda::MakeDevice({.graphs = false})
                                            : cpu::MakeDevice({.threads = 1});
  EXPECT_EQ(Mismatch(logits(*other, 50), batch, {}), "");
  for (const int sequences : {1, 7}) {
    EXPECT_EQ(Mismatch(logits(device(), sequences), {&batch[0], &batch[sequences]}, {}), "");
  }
}

TEST_P(DraftTest, AFailedDrawLeavesValidDraftsAndHarmsNoOtherSequence) {
  const DraftRig rig(device(), {.layer = DraftLayer::kMoe});
  Step step = {.ranges = {{0, 1, 0}, {0, 1, 1}},
               .tokens = {4, 5},
               .pages = {0, 1},
               .draws = {{.row = 0}, {.row = 1}},
               .successors = {{.draw = 0}, {.draw = 1}},
               .proposals = {{0, 0}, {1, 1}},
               .drafts = 3};
  rig.drafting().Run(step);
  const Row healthy = Split(rig.drafting().ReadDraftLogits(), kVocabulary).at(1);
  step.tokens[0] = DraftRig::kNanToken;
  const StepResult result = rig.drafting().Run(step);
  EXPECT_EQ(result.draws[0].token, kNoToken);
  ASSERT_EQ(result.drafts.size(), 6);
  for (const TokenId token : result.drafts) EXPECT_TRUE(token >= 0 && token < kVocabulary) << token;
  EXPECT_EQ(Split(rig.drafting().ReadDraftLogits(), kVocabulary).at(1), healthy);
}

TEST_P(DraftTest, ACopyOfAPageHoldsTheDraftLayerToo) {
  const DraftRig rig(device(), {});
  rig.drafting().Run(
      {.ranges = {{0, 3}}, .tokens = {4, 5, 6}, .pages = {0}, .successors = {{5}, {6}, {7}}});
  const auto continue_in = [&](PageId page, std::vector<PageCopy> copies) {
    rig.drafting().Run({.copies = std::move(copies),
                        .ranges = {{3, 1}},
                        .tokens = {7},
                        .pages = {page},
                        .draws = {Draw{}},
                        .successors = {{8}},
                        .proposals = {Proposal{}},
                        .drafts = 1});
    return rig.drafting().ReadDraftLogits();
  };
  const std::vector<float> forked = continue_in(1, {{0, 1}});
  EXPECT_EQ(forked, continue_in(0, {}));
}

TEST_P(SchemeTest, ADraftAttendsToWhatWriteCacheStored) {
  Drafting drafting(device(), {DraftLayer::kAttention, quantization()},
                    {1, 2, 3, 5, 9, 62, 64, 70});
  drafting.Play(1);
  EXPECT_EQ(drafting.Compare(AttentionTolerance(backend(), quantization().dense)), "");
}

TEST_P(SchemeTest, ADraftsHeadMayBeQuantized) {
  const Scheme scheme = quantization().dense;
  Drafting drafting(device(), {DraftLayer::kNothing, quantization(), scheme}, std::vector(24, 2));
  drafting.Advance(1, [](int /*i*/) { return Turn{}; });
  EXPECT_EQ(drafting.Compare(MlpTolerance(backend(), scheme)), "");
}

}  // namespace
}  // namespace waybill
