#include "quant/reference.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "quant/rounding.h"

namespace waybill::reference {
namespace {

Quantized PadAndRotate(std::span<const float> values, int inputs, int rotation) {
  const int groups = GroupsOf(inputs);
  const size_t rows = values.size() / inputs;
  Quantized result = {groups, std::vector<float>(Product(rows, groups, kGroupSize)),
                      std::vector<float>(Product(rows, groups), 1.0f)};
  for (size_t row = 0; row < rows; ++row) {
    std::ranges::copy(values.subspan(row * inputs, inputs),
                      &result.codes[Product(row, groups, kGroupSize)]);
  }
  Rotate(result.codes, rotation);
  return result;
}

std::span<float> Group(Quantized& values, size_t index) {
  return std::span(values.codes).subspan(index * kGroupSize, kGroupSize);
}

float SignedPeak(std::span<const float> group) { return std::ranges::max(group, {}, Magnitude); }

float QuantizeInt4Group(std::span<float> group) {
  const float peak = SignedPeak(group);
  if (Magnitude(peak) < kWeightFloor) {
    std::ranges::fill(group, 0.0f);
    return 0;
  }
  std::vector<int> grid;
  uint32_t grid_squared = 0;
  for (const float weight : group) {
    grid.push_back(RoundToInt(weight * int4::GridMultiplier(peak)));
    grid_squared += grid.back() * grid.back();
  }
  float best_fit = -1;
  float scale = 0;
  for (const float level : int4::PeakLevels()) {
    int dot = 0;
    int codes_squared = 0;
    for (const int v : grid) {
      dot += v * int4::Code(v, level);
      codes_squared += int4::Code(v, level) * int4::Code(v, level);
    }
    if (int4::Fit(dot, codes_squared) <= best_fit) continue;
    best_fit = int4::Fit(dot, codes_squared);
    scale = int4::Scale(grid_squared, dot, peak);
    std::ranges::transform(grid, group.begin(), [&](int v) { return int4::Code(v, level); });
  }
  return scale;
}

// Numbers the spans, and tells which one a group belongs to.
size_t SpanOf(size_t index, size_t groups, Span span) {
  if (span == Span::kGroup) return index;
  return span == Span::kRow ? index / groups
                            : index / groups / kGroupSize * groups + index % groups;
}

void QuantizeInPlace(Quantized& values, Element element, Span span, float floor) {
  if (element == Element::kBf16) {
    std::ranges::transform(values.codes, values.codes.begin(), RoundToBf16);
    return;
  }
  std::vector<float> peaks(values.scales.size());
  for (size_t i = 0; i < peaks.size(); ++i) {
    float& peak = peaks[SpanOf(i, values.groups, span)];
    peak = std::max(peak, Magnitude(SignedPeak(Group(values, i))));
  }
  for (size_t i = 0; i < peaks.size(); ++i) {
    if (element == Element::kInt4) {
      values.scales[i] = QuantizeInt4Group(Group(values, i));
      continue;
    }
    const Scaling scaling = ScalingFor(element, peaks[SpanOf(i, values.groups, span)], floor);
    values.scales[i] = scaling.scale;
    for (float& value : Group(values, i)) {
      const float scaled = value * scaling.multiplier;
      value = element == Element::kE4m3 ? FromE4m3(ToE4m3(scaled)) : RoundToInt(scaled);
    }
  }
}

}  // namespace

void Rotate(std::span<float> values, size_t size) {
  for (size_t stride = 1; stride < size; stride *= 2) {
    for (size_t i = 0; i < values.size(); ++i) {
      if ((i & stride) != 0) continue;
      const float u = values[i];
      const float v = values[i + stride];
      values[i] = u + v;
      values[i + stride] = u - v;
    }
  }
}

Quantized QuantizeWeights(std::span<const float> weights, int inputs, const Scheme& scheme) {
  Quantized result = PadAndRotate(weights, inputs, scheme.rotation);
  if (scheme.rotation > 0) {
    for (float& weight : result.codes) weight *= 1.0f / static_cast<float>(scheme.rotation);
  }
  QuantizeInPlace(result, scheme.weight, scheme.weight_span, kWeightFloor);
  return result;
}

Quantized QuantizeRows(std::span<const float> rows, int inputs, const Scheme& scheme) {
  Quantized result = PadAndRotate(rows, inputs, scheme.rotation);
  QuantizeInPlace(result, scheme.activation, scheme.activation_span, kActivationFloor);
  return result;
}

float Dot(const Quantized& weights, int output, const Quantized& rows, int row,
          const Scheme& scheme) {
  const bool per_row = scheme.activation_span == Span::kRow;
  float sum = 0;
  for (int group = 0; group < weights.groups; ++group) {
    const size_t w = Product(output, weights.groups) + group;
    const size_t x = Product(row, weights.groups) + group;
    float dot = 0;
    for (size_t k = 0; k < kGroupSize; ++k) {
      dot = std::fma(rows.codes[x * kGroupSize + k], weights.codes[w * kGroupSize + k], dot);
    }
    sum = std::fma(dot, per_row ? weights.scales[w] : weights.scales[w] * rows.scales[x], sum);
  }
  return per_row ? sum * rows.scales[Product(row, weights.groups)] : sum;
}

}  // namespace waybill::reference
