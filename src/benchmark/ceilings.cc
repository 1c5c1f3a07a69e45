#include "benchmark/ceilings.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <set>
#include <stdexcept>

#include "cpu/rates.h"
#include "device/arena_layout.h"

namespace waybill {
namespace {

// Far beyond any cache, and long enough to hide a launch.
struct Sizes {
  size_t bytes;
  int rows, inputs, outputs;
};
constexpr Sizes kGpuSizes = {size_t{2} << 30, 4096, 8192, 32768};

struct Probe {
  Element activation;
  std::string_view quantization;  // Whose dense layers multiply fastest in that type.
  std::string_view figure;
};
constexpr auto kProbes = std::to_array<Probe>({{Element::kBf16, "bf16", "bf16_tflops"},
                                               {Element::kE4m3, "wfp8afp8", "fp8_tflops"},
                                               {Element::kInt8, "w8a8", "int8_tflops"},
                                               {Element::kInt4, "", "int4_tflops"}});

double BestSeconds(const std::function<void()>& work) {
  double best = std::numeric_limits<double>::infinity();
  for (int attempt = 0; attempt < 6; ++attempt) {
    const auto start = BenchClock::now();
    work();
    best = std::min(best, SecondsSince(start));
  }
  return best;
}

// A checksum may be held up by its arithmetic, and a copy by its writes, so the better one counts.
double MeasureBandwidth(Device& device, size_t bytes) {
  const auto arena = device.Allocate(ArenaTag::kWeights, 2 * bytes);
  std::byte* const first = arena->data();
  device.Copy({first + bytes, bytes}, first);  // Unwritten host pages are all one page.
  const double copy = BestSeconds([&] { device.Copy({first, bytes}, first + bytes); });
  const double checksum = BestSeconds([&] { device.Checksum({first, 2 * bytes}); });
  return 2.0 * bytes / std::min(copy, checksum);
}

// Of the half-layers, the head is nearest to a bare GEMM.
double MeasureGemm(Device& device, const Sizes& sizes, const Quantization& quantization) {
  Matrix embedding = {{.part_outputs = {sizes.rows}, .inputs = sizes.inputs}};
  HeadBlock head = {
      {sizes.inputs},
      {{.part_outputs = {sizes.outputs}, .inputs = sizes.inputs, .scheme = quantization.dense}}};
  const auto lay_out = [&](ArenaLayout layout) {
    embedding.data = layout.TakeBytes(device.PackedBytes(embedding.shape));
    head.norm.data = layout.Take<float>(sizes.inputs);
    head.weights.data = layout.TakeBytes(device.PackedBytes(head.weights.shape));
    return layout.size();
  };
  const auto weights = device.Allocate(ArenaTag::kWeights, lay_out(ArenaLayout()));
  lay_out(ArenaLayout(weights->data()));
  // A GPU multiplies zeros faster, as they draw less power.
  if (!device.Put(embedding, 0, 0, RandomValues{.key = 1, .deviation = 1}) ||
      !device.Put(head.norm, 0, sizes.inputs, RandomValues{.mean = 1}) ||
      !device.Put(head.weights, 0, 0, RandomValues{.key = 2, .deviation = 1})) {
    throw std::logic_error("a dummy weight is not finite");
  }

  const DecoderShape shape = {.vocabulary = sizes.outputs,
                              .hidden = sizes.inputs,
                              .layers = 1,
                              .heads = 1,
                              .kv_heads = 1,
                              .head_dim = 64,
                              .rope = {.frequencies = std::vector<float>(32)},
                              .norm_epsilon = 1e-6f,
                              .quantization = quantization};
  const auto cache = device.Allocate(ArenaTag::kCache, device.PageBytes(shape));
  const auto executor = device.MakeExecutor(
      shape, {.rows = sizes.rows, .ranges = 1, .context = sizes.rows, .draws = sizes.rows});
  constexpr int kProducts = 4;
  executor->Bind(*cache, [&](Operations& operations) {
    operations.Embed(embedding);
    for (int i = 0; i < kProducts; ++i) operations.Head(head);
  });
  Step step = {.ranges = {{.count = sizes.rows}},
               .pages = std::vector<PageId>(CeilDiv(sizes.rows, kPageTokens))};
  for (int row = 0; row < sizes.rows; ++row) {
    step.tokens.push_back(row);
    step.draws.push_back({.row = row});
  }
  return 2.0 * Product(kProducts, sizes.rows, sizes.inputs, sizes.outputs) /
         BestSeconds([&] { executor->Run(step); });
}

}  // namespace

Ceilings::Ceilings(Device& device, bool on_gpu, const EngineOptions& options,
                   const ModelConfig& model)
    : device_(device) {
  const Quantization& quantization = model.shape.quantization;
  const std::set used = {Element::kBf16, quantization.dense.activation,
                         quantization.experts.activation, model.head_scheme().activation};
  if (on_gpu) {
    bytes_per_second_ = MeasureBandwidth(device, kGpuSizes.bytes);
    for (const Probe& probe : kProbes) {
      if (!used.contains(probe.activation)) continue;
      flops_per_second_[probe.activation] =
          MeasureGemm(device, kGpuSizes, ParseQuantization(probe.quantization));
    }
    return;
  }
  for (const Element activation : used) flops_per_second_[activation] = 0;
  if (used.contains(Element::kInt8)) flops_per_second_[Element::kInt4] = 0;
  MeasureCpu(options);
}

void Ceilings::MeasureCpu(const EngineOptions& options) {
  const cpu::Rates rates =
      cpu::MeasureRates({.threads = options.threads, .simd_target = options.simd_target});
  bytes_per_second_ = rates.read_bytes;
  for (auto& [element, rate] : flops_per_second_) {
    rate = rates.float_operations;
    if (element == Element::kInt8) rate = rates.int8_operations;
    if (element == Element::kInt4) rate = rates.int4_operations;
  }
}

Cost Ceilings::Of(double bytes, double flops, const Scheme& scheme) const {
  const bool nibbles = scheme.weight == Element::kInt4 && scheme.activation == Element::kInt8 &&
                       flops_per_second_.contains(Element::kInt4);
  const double rate = flops_per_second_.at(nibbles ? Element::kInt4 : scheme.activation);
  return {bytes, flops, std::max(bytes / bytes_per_second_, flops / rate)};
}

Cost Ceilings::Of(const MatrixShape& shape, double rows, double used) const {
  if (shape.inputs == 0) return {};
  return Of(used * device_.PackedBytes(shape) / shape.count,
            2 * rows * shape.inputs * shape.outputs(), shape.scheme);
}

std::vector<Figure> Ceilings::figures() const {
  std::vector<Figure> figures = {{"device", device_.name()},
                                 {"read_gb_per_second", bytes_per_second_ / 1e9, 1}};
  for (const Probe& probe : kProbes) {
    const auto rate = flops_per_second_.find(probe.activation);
    if (rate != flops_per_second_.end()) figures.emplace_back(probe.figure, rate->second / 1e12, 3);
  }
  return figures;
}

}  // namespace waybill
