// A half-layer may leave work for the next to finish, so each kind must be able to follow each.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "rig.h"
#include "scheme_fixture.h"
#include "tolerances.h"

namespace waybill {
namespace {

Rows Differences(Rows after, const Rows& before) {
  for (size_t row = 0; row < after.size(); ++row) {
    std::ranges::transform(after[row], before.at(row), after[row].begin(), std::minus());
  }
  return after;
}

// Runs ever more of its half-layers. What the last one adds is held to the formula of the residual
// that the device itself had before it, so errors do not pile up and tolerances stay as they are.
class Stack {
 public:
  Stack(Backend backend, Rig& rig)
      : backend_(backend),
        rig_(rig),
        step_(PrefillStep(RandomTokens(70, rig.shape().vocabulary, 1))),
        residuals_(rig.Inputs(step_.tokens)) {}

  std::string Add(const AttentionBlock& block) {
    Extend([block](Operations& operations) { operations.Attend(block); });
    std::vector<int> positions(residuals_.size());
    std::iota(positions.begin(), positions.end(), 0);
    return Compare(rig_.plain().Attend(block, residuals_, positions),
                   AttentionTolerance(backend_, block.qkv.weights.shape.scheme));
  }

  std::string Add(const DenseBlock& block) {
    Extend([block](Operations& operations) { operations.FeedForward(block); });
    Rows expected;
    for (const Row& row : residuals_) expected.push_back(rig_.plain().FeedForward(block, row));
    return Compare(expected, MlpTolerance(backend_, block.mlp.down.weights.shape.scheme));
  }

  std::string Add(const MoeBlock& block) {
    Extend([block](Operations& operations) { RunMoe(operations, block); });
    Rows expected;
    for (const Row& route : rig_.Routes(step_, block.moe_layer)) {
      const std::vector<ExpertId> experts(route.begin(), route.end());
      expected.push_back(rig_.plain().RunExperts(block, residuals_.at(expected.size()), experts));
    }
    return Compare(expected, MlpTolerance(backend_, block.down.shape.scheme));
  }

  std::string Add(const HeadBlock& block) {
    rig_.Bind(pass_, block);
    Rows expected;
    for (int row = 1; row < std::ssize(residuals_); row += 2) {
      step_.draws.push_back({.row = row});
      expected.push_back(rig_.plain().Logits(block, residuals_[row]));
    }
    return Mismatch(rig_.Logits(step_), expected, kLogitTolerance);
  }

 private:
  void Extend(const Pass& half_layer) {
    pass_ = [before = pass_, half_layer](Operations& operations) {
      before(operations);
      half_layer(operations);
    };
    rig_.Bind(pass_);
  }

  std::string Compare(const Rows& expected, const Tolerance& tolerance) {
    const Rows before = std::exchange(residuals_, rig_.Residuals(step_));
    return Mismatch(Differences(residuals_, before), expected, tolerance);
  }

  Backend backend_;
  Rig& rig_;
  Step step_;
  Rows residuals_;
  Pass pass_ = [](Operations& /*operations*/) {};
};

TEST_P(SchemeTest, HalfLayersFollowOneAnother) {
  DecoderShape shape = WithHeads(SmallShape(200, quantization()), 4, 2, 64, 32);
  shape = WithExperts(shape, 4, 2, 48, 200);
  shape.layers = 3;
  Rig rig(device(), shape);
  Stack stack(backend(), rig);
  for (int layer = 0; layer < shape.layers; ++layer) {
    AttentionBlock attention = rig.MakeAttention(false, false);
    attention.layer = layer;
    ASSERT_EQ(stack.Add(attention), "") << "attention " << layer;
    if (layer == 0) {
      const Mlp mlp = rig.weights().MakeMlp(200, 200, shape.quantization.dense, false);
      ASSERT_EQ(stack.Add(DenseBlock{rig.weights().MakeNorm(200), mlp}), "") << "dense FFN";
    } else {
      MoeBlock moe = rig.MakeMoe({}, 96);
      moe.moe_layer = layer - 1;
      ASSERT_EQ(stack.Add(moe), "") << "experts " << layer;
    }
  }
  EXPECT_EQ(stack.Add(HeadBlock{rig.weights().MakeNorm(200), rig.embedding()}), "") << "head";
}

}  // namespace
}  // namespace waybill
