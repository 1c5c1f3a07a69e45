// The embedding, the head and the dense FFN.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "rig.h"
#include "scheme_fixture.h"
#include "tolerances.h"

namespace waybill {
namespace {

class EmbedAndHeadTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, EmbedAndHeadTest, EachBackend(), BackendName());

void NoHalfLayers(Operations& /*operations*/) {}

TEST_P(EmbedAndHeadTest, TheResidualStartsAsTheScaledEmbedding) {
  Mismatches mismatches;
  for (const int hidden : {48, 200, 1400}) {
    DecoderShape shape = SmallShape(hidden);
    shape.vocabulary = 301;
    Rig rig(device(), shape);
    rig.Bind(NoHalfLayers);
    CheckAtEachRowCount([&](const Step& step) { return rig.Residuals(step); },
                        rig.ForEachToken([](const Row& input) { return input; }), {},
                        fmt::format("hidden {}", hidden), mismatches);
  }
  EXPECT_TRUE(mismatches.empty()) << mismatches.text();
}

// Draws in falling order of rows, so that a draw's number is not its row's.
Rows LogitsOfEachRow(Rig& rig, Step step) {
  for (int row = std::ssize(step.tokens) - 1; row >= 0; --row) step.draws.push_back({.row = row});
  Rows logits = rig.Logits(step);
  std::ranges::reverse(logits);
  return logits;
}

TEST_P(EmbedAndHeadTest, LogitsMatchTheFormula) {
  struct Case {
    int hidden, vocabulary;
    bool tied;
  };
  Mismatches mismatches;
  for (const auto [hidden, vocabulary, tied] :
       {Case{48, 1003, false}, {200, 301, true}, {256, 512, false}, {5120, 61, false}}) {
    DecoderShape shape = SmallShape(hidden);
    shape.vocabulary = vocabulary;
    Rig rig(device(), shape);
    const HeadBlock head = {
        rig.weights().MakeNorm(hidden),
        tied ? rig.embedding() : rig.weights().MakeMatrix(rig.embedding().shape)};
    rig.Bind(NoHalfLayers, head);
    CheckAtEachRowCount(
        [&](const Step& step) { return LogitsOfEachRow(rig, step); },
        rig.ForEachToken([&](const Row& input) { return rig.plain().Logits(head, input); }),
        kLogitTolerance, fmt::format("hidden {}, vocabulary {}", hidden, vocabulary), mismatches);
  }
  EXPECT_TRUE(mismatches.empty()) << mismatches.text();
}

TEST_P(EmbedAndHeadTest, DrawsMaySkipAndShareRowsWhateverTheNormWasStoredFrom) {
  Rig rig(device(), SmallShape(200));
  const HeadBlock head = {rig.weights().MakeNorm(200), rig.embedding()};
  rig.Bind(NoHalfLayers, head);
  Step step = PrefillStep(RandomTokens(300, rig.shape().vocabulary, 1));
  for (const int row : {299, 3, 3, 130, 0, 299}) step.draws.push_back({.row = row});

  const TypedValues half(DType::kF16, rig.weights().RandomRows(1, 200, 1));
  const TypedValues brain(DType::kBf16, rig.weights().RandomRows(1, 200, 1));
  for (const Values& norm : {Values(half.view()), {brain.view()}, {RandomValues{7, 1, 0.5f}}}) {
    rig.weights().Store(head.norm, norm);
    Rows expected;
    for (const Draw& draw : step.draws) {
      expected.push_back(rig.plain().Logits(head, rig.Input(step.tokens[draw.row])));
    }
    EXPECT_EQ(Mismatch(rig.Logits(step), expected, kLogitTolerance), "");
  }
}

// Without biases, Rig::kZeroToken must add exact zeros.
TEST_P(SchemeTest, DenseFfnMatchesTheFormula) {
  struct Case {
    int hidden, width;
    bool biased;
  };
  const Scheme scheme = quantization().dense;
  Mismatches mismatches;
  for (const auto [hidden, width, biased] :
       {Case{256, 128, false}, {200, 200, true}, {48, 1400, false}, {1400, 48, true}}) {
    DecoderShape shape = SmallShape(hidden, quantization());
    shape.dense_width = width + (biased ? 300 : 0);  // A block need not be the model's widest.
    Rig rig(device(), shape);
    const DenseBlock block = {rig.weights().MakeNorm(hidden),
                              rig.weights().MakeMlp(hidden, width, scheme, biased)};
    rig.Bind([&](Operations& operations) { operations.FeedForward(block); });
    CheckAtEachRowCount(
        [&](const Step& step) { return rig.Additions(step); },
        rig.ForEachToken([&](const Row& input) { return rig.plain().FeedForward(block, input); }),
        MlpTolerance(backend(), scheme),
        fmt::format("hidden {}, width {}{}", hidden, width, biased ? ", biases" : ""), mismatches);
  }
  EXPECT_TRUE(mismatches.empty()) << mismatches.text();
}

}  // namespace
}  // namespace waybill
