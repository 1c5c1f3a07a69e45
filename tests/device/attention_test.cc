#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "rig.h"
#include "scheme_fixture.h"
#include "tolerances.h"

namespace waybill {
namespace {

// They end just past a page or a block of 256 keys, or on one, and fill a step of over 1,100 rows.
constexpr std::array kLengths = {650, 259, 130, 67, 64, 7, 1};
constexpr int kVocabulary = 500;
constexpr TokenId kNanToken = kVocabulary;

struct Piece {
  int sequence, first, count;
};
using Schedule = std::vector<std::vector<Piece>>;  // The pieces of each step.

// Prefills each sequence but for its last `held_back` positions, in steps of `rows`.
Schedule Prefill(int rows, int held_back = 0) {
  Schedule schedule;
  int room = 0;
  for (int sequence = 0; sequence < std::ssize(kLengths); ++sequence) {
    for (int first = 0; first < kLengths[sequence] - held_back;) {
      if (room == 0) {
        schedule.emplace_back();
        room = rows;
      }
      const int count = std::min(room, kLengths[sequence] - held_back - first);
      schedule.back().push_back({sequence, first, count});
      first += count;
      room -= count;
    }
  }
  return schedule;
}

// Ends all sequences with a step of one position each, one of three each, and then each alone.
Schedule Decode() {
  Schedule schedule = Prefill(500, /*held_back=*/5);
  schedule.resize(schedule.size() + 2);
  const size_t together = schedule.size() - 2;
  for (int sequence = 0; sequence < std::ssize(kLengths); ++sequence) {
    const int length = kLengths[sequence];
    if (length >= 5) {
      schedule[together].push_back({sequence, length - 5, 1});
      schedule[together + 1].push_back({sequence, length - 4, 3});
    }
    schedule.push_back({{sequence, length - 1, 1}});
  }
  return schedule;
}

std::vector<TokenId> TokensOf(int sequence) {
  return RandomTokens(kLengths[sequence], kVocabulary, sequence);
}

// The row of the sequence's first position, where all are listed one after another.
int FirstRow(int sequence) { return std::reduce(kLengths.begin(), kLengths.begin() + sequence); }

// Gives what attention added at every position. Each seed deals the pages differently.
Rows RunSchedule(Rig& rig, const Schedule& schedule, int seed) {
  constexpr int kPagesEach = CeilDiv(kLengths[0], kPageTokens);
  std::vector<PageId> deck(Rig::kPages);
  std::iota(deck.begin(), deck.end(), 0);
  std::ranges::shuffle(deck, std::mt19937(seed));
  Rows additions(FirstRow(kLengths.size()));
  for (const std::vector<Piece>& pieces : schedule) {
    Step step;
    for (const auto [sequence, first, count] : pieces) {
      step.ranges.push_back({first, count, static_cast<int>(step.pages.size())});
      std::copy_n(&deck[Product(sequence, kPagesEach)], CeilDiv(first + count, kPageTokens),
                  std::back_inserter(step.pages));
      std::copy_n(TokensOf(sequence).begin() + first, count, std::back_inserter(step.tokens));
    }
    Rows rows = rig.Additions(step);
    size_t row = 0;
    for (const auto [sequence, first, count] : pieces) {
      for (int i = 0; i < count; ++i)
        additions[FirstRow(sequence) + first + i].swap(rows.at(row++));
    }
  }
  return additions;
}

std::vector<std::string> Labels() {
  std::vector<std::string> labels;
  for (const int length : kLengths) {
    for (int i = 0; i < length; ++i) labels.push_back(fmt::format("position {} of {}", i, length));
  }
  return labels;
}

// The formula's side of a comparison, for the positions at the edges and a few between.
class SampledFormula {
 public:
  SampledFormula(const Rig& rig, const AttentionBlock& block) {
    const std::vector<std::string> labels = Labels();
    for (int sequence = 0; sequence < std::ssize(kLengths); ++sequence) {
      std::vector<int> positions;
      for (int i = 0; i < kLengths[sequence]; ++i) {
        if ((i + 1) % kPageTokens > 2 && i % 37 != 0 && i < kLengths[sequence] - 3) continue;
        positions.push_back(i);
        rows_.push_back(FirstRow(sequence) + i);
        labels_.push_back(labels[rows_.back()]);
      }
      std::ranges::move(rig.plain().Attend(block, rig.Inputs(TokensOf(sequence)), positions),
                        std::back_inserter(expected_));
    }
  }

  std::string MismatchOf(const Rows& additions, const Tolerance& tolerance) const {
    Rows sampled;
    for (const int row : rows_) sampled.push_back(additions[row]);
    return Mismatch(sampled, expected_, tolerance, labels_);
  }

 private:
  std::vector<int> rows_;
  std::vector<std::string> labels_;
  Rows expected_;
};

DecoderShape Shape(int hidden, int heads, int kv_heads, int head_dim, int rope_pairs,
                   const Quantization& quantization = {}) {
  DecoderShape shape =
      WithHeads(SmallShape(hidden, quantization), heads, kv_heads, head_dim, rope_pairs);
  shape.vocabulary = kVocabulary + 1;
  return shape;
}

struct Extras {
  bool qk_norm = false;
  bool biased = false;
};

AttentionBlock BindAttention(Rig& rig, const Extras& extras = {}) {
  const AttentionBlock block = rig.MakeAttention(extras.qk_norm, extras.biased);
  rig.Bind([block](Operations& operations) { operations.Attend(block); });
  return block;
}

void ExpectFormula(Backend backend, Device& device, const DecoderShape& shape,
                   const Extras& extras = {}) {
  Rig rig(device, shape);
  const SampledFormula formula(rig, BindAttention(rig, extras));
  const Tolerance tolerance = AttentionTolerance(backend, shape.quantization.dense);
  const std::array<std::pair<std::string, Schedule>, 4> schedules = {
      {{"one step", Prefill(1280)},
       {"steps of 300", Prefill(300)},
       {"steps of 70", Prefill(70)},
       {"decoding", Decode()}}};
  Mismatches mismatches;
  Rows first;
  int seed = 0;
  for (const auto& [name, schedule] : schedules) {
    const Rows additions = RunSchedule(rig, schedule, ++seed);
    const std::string mismatch = formula.MismatchOf(additions, tolerance);
    mismatches.Add(name, mismatch);
    if (!mismatch.empty()) continue;
    if (first.empty()) first = additions;
    mismatches.Add(name + ", against earlier bits", Mismatch(additions, first, {}, Labels()));
  }
  EXPECT_TRUE(mismatches.empty()) << mismatches.text();
}

TEST_P(SchemeTest, AttentionMatchesTheFormula) {
  ExpectFormula(backend(), device(), Shape(200, 3, 1, 64, 32, quantization()), {.biased = true});
}

class AttentionTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, AttentionTest, EachBackend(), BackendName());

TEST_P(AttentionTest, OneHeadOf128) {
  ExpectFormula(backend(), device(), Shape(128, 1, 1, 128, 64));
}

TEST_P(AttentionTest, GroupsOfFiveWithInterleavedRope) {
  DecoderShape shape = Shape(48, 10, 2, 128, 64);
  shape.rope.interleaved = true;
  ExpectFormula(backend(), device(), shape);
}

TEST_P(AttentionTest, AGroupOfTwelveWithPartialRopeQkNormAndBiases) {
  ExpectFormula(backend(), device(), Shape(48, 12, 1, 128, 32), {.qk_norm = true, .biased = true});
}

TEST_P(AttentionTest, HeadsOf16WithoutGroups) {
  ExpectFormula(backend(), device(), Shape(48, 3, 3, 16, 8), {.qk_norm = true});
}

TEST_P(AttentionTest, HeadsOf80WithPartialInterleavedAndMagnifiedRope) {
  DecoderShape shape = Shape(200, 6, 2, 80, 10);
  shape.rope.interleaved = true;
  shape.rope.magnitude = 1.14f;
  ExpectFormula(backend(), device(), shape, {.qk_norm = true});
}

// Scores lie hundreds apart, so a later page's term often overflows at an earlier page's level.
TEST_P(AttentionTest, ScoresMayRiseBeyondWhatAnExponentHolds) {
  DecoderShape shape = Shape(48, 4, 2, 128, 64);
  shape.attention_scale *= 100;
  ExpectFormula(backend(), device(), shape, {.qk_norm = true});
}

TEST_P(AttentionTest, AnFp8CacheRoundsEachHeadOfEachPosition) {
  for (const int head_dim : {128, 80, 16}) {
    DecoderShape shape = Shape(48, 4, 2, head_dim, 8);
    shape.fp8_cache = true;
    ExpectFormula(backend(), device(), shape, {.qk_norm = true});
  }
}

TEST_P(AttentionTest, StaleNanInPagesChangesNoBit) {
  for (const auto& [head_dim, fp8] : {std::pair(80, false), {64, false}, {80, true}}) {
    DecoderShape shape = Shape(48, 4, 2, head_dim, 8);
    shape.fp8_cache = fp8;
    Rig rig(device(), shape);
    rig.Poison(kNanToken);
    BindAttention(rig);
    const Rows clean = RunSchedule(rig, Prefill(1280), 0);
    for (const Schedule& schedule : {Prefill(1280), Prefill(70), Decode()}) {
      for (PageId first_page = 0; first_page < Rig::kPages; first_page += 16) {
        Step step = {.ranges = {{.count = 16 * kPageTokens}},
                     .tokens = std::vector(Product(16, kPageTokens), kNanToken),
                     .pages = std::vector<PageId>(16)};
        std::iota(step.pages.begin(), step.pages.end(), first_page);
        ASSERT_TRUE(std::isnan(rig.Residuals(step).at(0).at(0)));
      }
      ASSERT_EQ(Mismatch(RunSchedule(rig, schedule, 1), clean, {}, Labels()), "")
          << "head size " << head_dim << ", " << schedule.size() << " steps";
    }
  }
}

// Neighbouring rows share their loads of keys and values.
TEST_P(AttentionTest, ALaterNanInTheSameStepChangesNoBit) {
  if (backend() != Backend::kCpu) GTEST_SKIP() << "only the CPU promises this";
  Rig rig(device(), Shape(48, 4, 2, 64, 8));
  rig.Poison(kNanToken);
  BindAttention(rig);
  Step step = {.ranges = {{.count = 9}}, .tokens = RandomTokens(9, kVocabulary, 1), .pages = {0}};
  const Rows clean = rig.Residuals(step);
  for (int row = 8; row > 0; --row) {
    step.tokens[row] = kNanToken;
    const Rows rows = rig.Residuals(step);
    EXPECT_TRUE(std::isnan(rows[row][0]));
    EXPECT_TRUE(std::equal(rows.begin(), rows.begin() + row, clean.begin())) << "NaN at " << row;
  }
}

// Both layers run, so a copy must cover both, and neither may write on the other's keys.
TEST_P(AttentionTest, ForksShareFullPagesAndCopyTheLastOne) {
  constexpr int kForks = 70;
  Rig rig(device(), Shape(48, 4, 2, 64, 32));
  std::array blocks = {rig.MakeAttention(false, false), rig.MakeAttention(false, false)};
  blocks[0].layer = 0;
  rig.Bind([&](Operations& operations) {
    for (const AttentionBlock& block : blocks) operations.Attend(block);
  });
  std::vector<TokenId> tokens = RandomTokens(300, kVocabulary, 1);
  const Step parent = PrefillStep(tokens);
  rig.Residuals(parent);

  Step forks;
  for (int fork = 0; fork < kForks; ++fork) {
    forks.copies.push_back({parent.pages.back(), Rig::kPages - 1 - fork});
    forks.ranges.push_back({300, 1, static_cast<int>(forks.pages.size())});
    forks.pages.insert(forks.pages.end(), parent.pages.begin(), parent.pages.end());
    forks.pages.back() = forks.copies.back().to;
    forks.tokens.push_back(fork);
  }
  const Rows forked = rig.Residuals(forks);
  for (const int fork : {0, 33, kForks - 1}) {
    tokens.resize(300);
    tokens.push_back(fork);
    EXPECT_EQ(Mismatch({forked.at(fork)}, {rig.Residuals(PrefillStep(tokens)).back()}, {}), "")
        << "fork " << fork;
  }
}

}  // namespace
}  // namespace waybill
