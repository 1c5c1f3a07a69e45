#include "image/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "image/decode.h"

namespace waybill {
namespace {

constexpr int kWeightBits = 22;

// Keys' cubic, with a = -0.5.
double Cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The consecutive inputs that make one output.
struct Taps {
  int first = 0;
  std::vector<int32_t> weights;
};

std::vector<Taps> TapsFor(int inputs, int outputs) {
  const double scale = static_cast<double>(inputs) / outputs;
  const double spread = std::max(scale, 1.0);
  std::vector<Taps> all(outputs);
  for (int output = 0; output < outputs; ++output) {
    const double centre = (output + 0.5) * scale;
    const int first = std::max(static_cast<int>(std::floor(centre - 2 * spread + 0.5)), 0);
    const int end = std::min(static_cast<int>(std::floor(centre + 2 * spread + 0.5)), inputs);
    std::vector<double> weights;
    for (int i = first; i < end; ++i) weights.push_back(Cubic((i - centre + 0.5) * (1 / spread)));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    all[output].first = first;
    for (const double weight : weights) {
      all[output].weights.push_back(std::lround(weight / total * (1 << kWeightBits)));
    }
  }
  return all;
}

// Resamples the middle axis of [outer][size][inner] bytes, and updates `size`.
void Resample(std::vector<uint8_t>& bytes, int outer, int& size, int inner, int new_size) {
  if (size == new_size) return;
  const std::vector<Taps> all = TapsFor(size, new_size);
  std::vector<uint8_t> result(Product(outer, new_size, inner));
  std::vector<int32_t> sums(inner);
  uint8_t* out = result.data();
  for (int line = 0; line < outer; ++line) {
    for (const Taps& taps : all) {
      std::ranges::fill(sums, 1 << (kWeightBits - 1));
      const uint8_t* in = &bytes[(Product(line, size) + taps.first) * inner];
      for (const int32_t weight : taps.weights) {
        for (int32_t& sum : sums) sum += weight * *in++;
      }
      for (const int32_t sum : sums) *out++ = std::clamp(sum >> kWeightBits, 0, 255);
    }
  }
  bytes = std::move(result);
  size = new_size;
}

int FitSide(int side, const Bitmap& bitmap, const PixelRange& range) {
  // Ties go to even.
  const auto rounded = [](double any) { return kCellSide * std::nearbyint(any / kCellSide); };
  const double rounded_area = rounded(bitmap.height) * rounded(bitmap.width);
  const double area = static_cast<double>(bitmap.height) * bitmap.width;
  if (rounded_area > range.most) {
    const double cells = std::floor(side / std::sqrt(area / range.most) / kCellSide);
    return kCellSide * std::max(static_cast<int>(cells), 1);
  }
  if (rounded_area < range.least) {
    const double cells = std::ceil(side * std::sqrt(range.least / area) / kCellSide);
    return kCellSide * static_cast<int>(cells);
  }
  return static_cast<int>(rounded(side));
}

}  // namespace

Image FitToCells(Bitmap bitmap, const PixelRange& range) {
  const int new_height = FitSide(bitmap.height, bitmap, range);
  const int new_width = FitSide(bitmap.width, bitmap, range);
  auto& [height, width, rgb] = bitmap;
  // Each pass rounds to bytes, so their order shows. Pillow shortens a very tall image first.
  if (height > 100 * width && new_height < height) {
    Resample(rgb, 1, height, width * kChannels, new_height);
  }
  Resample(rgb, height, width, kChannels, new_width);
  Resample(rgb, 1, height, width * kChannels, new_height);
  return Image(std::move(bitmap));
}

// Sides that are rounded up, or held at one cell, can take an image beyond its range.
int MostCells(const PixelRange& range) {
  constexpr int kCellPixels = kCellSide * kCellSide;
  return std::max(range.most / kCellPixels,
                  2 * CeilDiv(range.least, kCellPixels) + kMaxAspectRatio);
}

}  // namespace waybill
