#include "plain.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

#include "base/arithmetic.h"
#include "quant/reference.h"
#include "quant/rounding.h"

namespace waybill {
namespace {

// Several times what fp32 loses in a router's logit, or in a score that a bias of 7 is added to.
constexpr double kNearTie = 1e-5;

Row Rounded(Row row) {
  for (double& value : row) value = RoundToBf16(static_cast<float>(value));
  return row;
}

Row Scaled(Row row, double factor) {
  for (double& value : row) value *= factor;
  return row;
}

Row Sum(Row a, const Row& b) {
  std::ranges::transform(a, b, a.begin(), std::plus());
  return a;
}

template <class A, class B>
double Dot(const A* a, const B* b, size_t count) {
  return std::transform_reduce(a, a + count, b, 0.0, std::plus(), std::multiplies<double>());
}

Row Softmax(Row row) {
  const double peak = std::ranges::max(row);
  for (double& value : row) value = std::exp(value - peak);
  return Scaled(row, 1 / std::accumulate(row.begin(), row.end(), 0.0));
}

Row Scores(Gate gate, Row logits) {
  if (gate == Gate::kSoftmax) return Softmax(logits);
  for (double& value : logits) value = 1 / (1 + std::exp(-value));
  return logits;
}

// The `count` largest. An exact tie is no near-tie: it comes of equal weights, in fp32 too.
std::vector<ExpertId> Largest(const Row& values, size_t count, bool& near_tie) {
  std::vector<ExpertId> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  for (size_t i = 0; i < count && i + 1 < order.size(); ++i) {
    const double gap = values[order[i]] - values[order[i + 1]];
    near_tie = near_tie || (gap > 0 && gap < kNearTie);
  }
  order.resize(count);
  return order;
}

Row KeepBestRuns(const Router& router, const Row& values, bool& near_tie) {
  const size_t length = values.size() / router.runs;
  Row run_scores;
  for (auto begin = values.begin(); begin != values.end(); begin += length) {
    Row run(begin, begin + length);
    std::ranges::sort(run, std::greater());
    run_scores.push_back(run[0] + run[1]);
  }
  Row kept(values.size(), -std::numeric_limits<double>::infinity());
  for (const size_t run : Largest(run_scores, router.kept_runs, near_tie)) {
    std::copy_n(&values[run * length], length, &kept[run * length]);
  }
  return kept;
}

// Empty if the token chose none of the experts in [begin, end).
Row SumTree(const std::map<int, Row>& outputs, int begin, int end) {
  const auto first = outputs.lower_bound(begin);
  if (first == outputs.end() || first->first >= end) return {};
  if (end - begin == 1) return first->second;
  Row left = SumTree(outputs, begin, (begin + end) / 2);
  Row right = SumTree(outputs, (begin + end) / 2, end);
  if (left.empty()) return right;
  return right.empty() ? left : Rounded(Sum(left, right));
}

// keys: [position][KV head][dim]; values: [position][KV head * dim].
Row AttendOneHead(const Row& query, std::span<const Rows> keys, std::span<const Row> values,
                  int kv_head, double scale) {
  Row scores;
  for (const Rows& key : keys) {
    scores.push_back(scale * Dot(query.data(), key[kv_head].data(), query.size()));
  }
  const Row shares = Softmax(scores);
  Row output(query.size());
  for (size_t position = 0; position < shares.size(); ++position) {
    const double* value = &values[position][kv_head * query.size()];
    for (size_t i = 0; i < output.size(); ++i) output[i] += shares[position] * value[i];
  }
  return Rounded(output);
}

// The scale is the power of two that puts the peak between 128 and 256.
void RoundForFp8Cache(std::span<double> head) {
  const auto [least, most] = std::ranges::minmax(head);
  if (least == 0 && most == 0) return;
  const double scale = std::ldexp(1.0, std::ilogb(std::max(-least, most)) - 7);
  for (double& x : head) x = FromE4m3(ToE4m3(static_cast<float>(x / scale))) * scale;
}

}  // namespace

Row PlainFormulas::Embed(const Matrix& table, TokenId token) const {
  const float* values = &weights_.values(table)[Product(token, shape_.hidden)];
  Row row(shape_.hidden);
  for (size_t i = 0; i < row.size(); ++i) row[i] = shape_.embedding_scale * RoundToBf16(values[i]);
  return row;
}

Rows PlainFormulas::Attend(const AttentionBlock& block, const Rows& sequence,
                           std::span<const int> positions) const {
  std::vector<Rows> keys;
  Rows values;
  for (const Row& residual : sequence) {
    const Row input = Normalize(residual, block.norm);
    keys.push_back(SplitAndTurn(Project(block.qkv, 1, input), block.k_norm, keys.size()));
    values.push_back(Project(block.qkv, 2, input));
    if (!shape_.fp8_cache) continue;
    for (int head = 0; head < shape_.kv_heads; ++head) {
      RoundForFp8Cache(keys.back()[head]);
      RoundForFp8Cache(
          std::span(values.back()).subspan(Product(head, shape_.head_dim), shape_.head_dim));
    }
  }
  Rows added;
  for (const int position : positions) {
    const Row input = Normalize(sequence[position], block.norm);
    const Rows queries = SplitAndTurn(Project(block.qkv, 0, input), block.q_norm, position);
    Row attended;
    for (int head = 0; head < shape_.heads; ++head) {
      const Row output =
          AttendOneHead(queries[head], std::span(keys).first(position + 1).subspan(block.first_key),
                        std::span(values).subspan(block.first_key),
                        head / (shape_.heads / shape_.kv_heads), shape_.attention_scale);
      attended.insert(attended.end(), output.begin(), output.end());
    }
    added.push_back(Scaled(Project(block.out, 0, attended), shape_.residual_scale));
  }
  return added;
}

Row PlainFormulas::FeedForward(const DenseBlock& block, const Row& residual) const {
  const Row hidden = SwiGlu(block.mlp.gate_up, Normalize(residual, block.norm));
  return Scaled(Project(block.mlp.down, 0, hidden), shape_.residual_scale);
}

PlainRoute PlainFormulas::Route(const MoeBlock& block, const Row& residual) const {
  const Router& router = block.router;
  const Row logits = RouterLogits(block, residual);
  Row values = Scores(router.gate, logits);
  if (router.bias) {
    const std::vector<float>& bias = weights_.values(router.bias);
    values = Sum(values, Row(bias.begin(), bias.end()));
  }
  PlainRoute route;
  if (router.runs > 1) values = KeepBestRuns(router, values, route.near_tie);
  for (size_t expert = 0; expert < values.size() && !router.bias; ++expert) {
    if (std::isfinite(values[expert])) values[expert] = logits[expert];
  }
  route.experts = Largest(values, shape_.top_k, route.near_tie);
  return route;
}

Row PlainFormulas::RunExperts(const MoeBlock& block, const Row& residual,
                              std::span<const ExpertId> experts) const {
  const Router& router = block.router;
  const Row scores = Scores(router.gate, RouterLogits(block, residual));
  double total = 0;
  for (const ExpertId expert : experts) total += scores.at(expert);
  const double divisor = router.normalize ? std::max<double>(total, router.least_sum) : 1;

  const Row input = Normalize(residual, block.norm);
  std::map<int, Row> outputs;
  for (const ExpertId expert : experts) {
    const Row output = Multiply(block.down, expert, 0, SwiGlu({block.gate_up}, input, expert));
    outputs[expert] = Rounded(Scaled(output, router.scale * scores[expert] / divisor));
  }
  Row sum = SumTree(outputs, 0, shape_.experts);
  if (block.shared) {
    sum = Sum(sum, Project(block.shared.down, 0, SwiGlu(block.shared.gate_up, input)));
  }
  return Scaled(sum, shape_.residual_scale);
}

Row PlainFormulas::Logits(const HeadBlock& block, const Row& residual) const {
  const Row logits = Multiply(block.weights, 0, 0, Normalize(residual, block.norm));
  return Scaled(logits, 1.0 / shape_.logit_divisor);
}

Row PlainFormulas::Join(const JoinBlock& block, const Row& residual, TokenId token) const {
  const Row embedding = Scaled(Embed(block.embedding, token), 1.0 / shape_.embedding_scale);
  const Row state = block.state_norm ? Normalize(residual, block.state_norm) : residual;
  Row joined = Normalize(embedding, block.embedding_norm);
  std::ranges::copy(Normalize(state, block.hidden_norm), std::back_inserter(joined));
  return Project(block.projection, 0, joined);
}

Row PlainFormulas::Normalize(Row row, const Vector& norm) const {
  const double mean_square = Dot(row.data(), row.data(), row.size()) / row.size();
  const double factor = 1 / std::sqrt(mean_square + shape_.norm_epsilon);
  const std::vector<float>& gains = weights_.values(norm);
  for (size_t i = 0; i < row.size(); ++i) row[i] *= factor * gains[i];
  return row;
}

Row PlainFormulas::Multiply(const Matrix& matrix, int index, int part, const Row& input) const {
  const MatrixShape& shape = matrix.shape;
  const reference::Quantized& w = weights_.Quantized(matrix, index, part);
  const reference::Quantized x = reference::QuantizeRows(
      std::vector<float>(input.begin(), input.end()), shape.inputs, shape.scheme);
  Row outputs(shape.part_outputs[part]);
  for (size_t output = 0, i = 0; output < outputs.size(); ++output) {
    for (size_t group = 0; group < x.scales.size(); ++group, ++i) {
      outputs[output] += Dot(&w.codes[i * kGroupSize], &x.codes[group * kGroupSize], kGroupSize) *
                         w.scales[i] * x.scales[group];
    }
  }
  return outputs;
}

Row PlainFormulas::Project(const Linear& linear, int part, const Row& input, int index) const {
  const Row outputs = Multiply(linear.weights, index, part, input);
  if (!linear.bias) return Rounded(outputs);
  const std::array<int, 3>& parts = linear.weights.shape.part_outputs;
  const float* bias = &weights_.values(linear.bias)[std::reduce(parts.data(), &parts[part])];
  return Rounded(Sum(outputs, Row(bias, bias + outputs.size())));
}

Row PlainFormulas::SwiGlu(const Linear& gate_up, const Row& input, int index) const {
  const Row gate = Project(gate_up, 0, input, index);
  Row hidden = Project(gate_up, 1, input, index);
  for (size_t i = 0; i < hidden.size(); ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
  return Rounded(hidden);
}

Rows PlainFormulas::SplitAndTurn(const Row& projected, const Vector& norm, int position) const {
  const Rope& rope = shape_.rope;
  const size_t pairs = rope.frequencies.size();
  Rows heads;
  for (auto begin = projected.begin(); begin != projected.end(); begin += shape_.head_dim) {
    Row head(begin, begin + shape_.head_dim);
    if (norm) head = Normalize(head, norm);
    for (size_t i = 0; i < pairs; ++i) {
      const double angle = static_cast<float>(position) * rope.frequencies[i];
      double& a = head[rope.interleaved ? 2 * i : i];
      double& b = head[rope.interleaved ? 2 * i + 1 : i + pairs];
      const double turned_a = a * std::cos(angle) - b * std::sin(angle);
      b = rope.magnitude * (b * std::cos(angle) + a * std::sin(angle));
      a = rope.magnitude * turned_a;
    }
    heads.push_back(Rounded(head));
  }
  return heads;
}

Row PlainFormulas::RouterLogits(const MoeBlock& block, const Row& residual) const {
  const Row input = Normalize(residual, block.norm);
  const std::vector<float>& router = weights_.values(block.router.weights);
  Row logits(shape_.experts);
  for (size_t expert = 0; expert < logits.size(); ++expert) {
    logits[expert] = Dot(&router[expert * input.size()], input.data(), input.size());
  }
  return logits;
}

}  // namespace waybill
