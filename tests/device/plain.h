#pragma once

#include <span>
#include <vector>

#include "base/ids.h"
#include "closeness.h"
#include "device/blocks.h"
#include "test_weights.h"

namespace waybill {

struct PlainRoute {
  std::vector<ExpertId> experts;
  bool near_tie = false;  // The rounding of fp32 may choose or order them otherwise.
};

// Each operation's formula in double, rounded only where docs/numerics.md says. A half-layer takes
// the residual and gives what is added to it.
class PlainFormulas {
 public:
  PlainFormulas(const DecoderShape& shape, const TestWeights& weights)
      : shape_(shape), weights_(weights) {}

  Row Embed(const Matrix& table, TokenId token) const;
  // For the given positions of one sequence. Its rows before first_key may hold anything.
  Rows Attend(const AttentionBlock& block, const Rows& sequence,
              std::span<const int> positions) const;
  Row FeedForward(const DenseBlock& block, const Row& residual) const;
  PlainRoute Route(const MoeBlock& block, const Row& residual) const;
  // Takes the experts as given, so that a near-tie changes nothing.
  Row RunExperts(const MoeBlock& block, const Row& residual,
                 std::span<const ExpertId> experts) const;
  Row Logits(const HeadBlock& block, const Row& residual) const;
  // The draft layer's first residual.
  Row Join(const JoinBlock& block, const Row& residual, TokenId token) const;

 private:
  Row Normalize(Row row, const Vector& norm) const;
  Row Multiply(const Matrix& matrix, int index, int part, const Row& input) const;
  Row Project(const Linear& linear, int part, const Row& input, int index = 0) const;
  Row SwiGlu(const Linear& gate_up, const Row& input, int index = 0) const;
  Rows SplitAndTurn(const Row& projected, const Vector& norm, int position) const;
  Row RouterLogits(const MoeBlock& block, const Row& residual) const;

  const DecoderShape& shape_;
  const TestWeights& weights_;
};

}  // namespace waybill
