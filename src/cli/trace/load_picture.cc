#include "cli/trace/load_picture.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string_view>

namespace waybill {
namespace {

constexpr int kLeft = 80;
constexpr int kTop = 64;
constexpr int kRight = 80;
constexpr int kBottom = 96;
constexpr int kPlotWidth = 720;
constexpr int kRowHeight = 20;
constexpr int kLabelWidth = 32;
constexpr int kSwatchWidth = 48;

// Blue below an even share and red above it, which colour-blind readers can tell apart too.
// Each is reached at a factor of four.
std::string Colour(double share) {
  using Rgb = std::array<double, 3>;
  constexpr Rgb kEven = {240, 240, 240};
  const Rgb end = share < 1 ? Rgb{33, 102, 172} : Rgb{178, 24, 43};
  const double distance = std::abs(std::log2(std::clamp(share, 0.25, 4.0))) / 2;
  std::string colour = "#";
  for (size_t i = 0; i < end.size(); ++i) {
    colour += fmt::format("{:02x}", std::lround(std::lerp(kEven[i], end[i], distance)));
  }
  return colour;
}

// Requires `text` without markup.
std::string Text(int x, int y, std::string_view anchor, std::string_view text) {
  return fmt::format("<text x=\"{}\" y=\"{}\" text-anchor=\"{}\">{}</text>\n", x, y, anchor, text);
}

std::string Box(int x, int y, int width, double share, std::string_view tooltip) {
  return fmt::format(
      "<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"{}\" fill=\"{}\"><title>{}</title></rect>\n",
      x, y, width, kRowHeight - 1, Colour(share), tooltip);
}

std::string Legend(int y) {
  std::string svg;
  int x = kLeft;
  for (const double share : {0.25, 0.5, 1.0, 2.0, 4.0}) {
    const std::string label = fmt::format("{}×", share);
    svg += Box(x, y, kSwatchWidth, share, label);
    svg += Text(x + kSwatchWidth / 2, y + kRowHeight + 14, "middle", label);
    x += kSwatchWidth;
  }
  return svg + Text(x + 10, y + 14, "start", "an even share of the tokens");
}

}  // namespace

std::string LoadPicture(const std::vector<LayerLoad>& layers, int64_t rows, int top_k) {
  const auto experts = static_cast<int>(layers.front().tokens.size());
  const int cell = std::max(2, kPlotWidth / experts);
  const int right = kLeft + cell * experts;
  const double even = static_cast<double>(rows) * top_k / experts;

  std::string body =
      Text(kLeft, 28, "start",
           fmt::format("Expert load: {} tokens, each to {} of {} experts", rows, top_k, experts));
  body += Text(right + 10, kTop - 8, "start", "busiest");
  int y = kTop;
  for (const LayerLoad& load : layers) {
    body += Text(kLeft - 10, y + 14, "end", fmt::format("layer {}", load.layer));
    for (int expert = 0; expert < experts; ++expert) {
      const int64_t tokens = load.tokens[expert];
      body += Box(kLeft + expert * cell, y, cell > 4 ? cell - 1 : cell,
                  static_cast<double>(tokens) / even,
                  fmt::format("layer {}, expert {}: {} tokens", load.layer, expert, tokens));
    }
    const auto busiest = static_cast<double>(std::ranges::max(load.tokens));
    body += Text(right + 10, y + 14, "start", fmt::format("{:.2f}×", busiest / even));
    y += kRowHeight;
  }
  const auto stride = static_cast<int>(std::bit_ceil<unsigned>((kLabelWidth + cell - 1) / cell));
  for (int expert = 0; expert < experts; expert += stride) {
    body += Text(kLeft + expert * cell + cell / 2, y + 16, "middle", std::to_string(expert));
  }
  body += Text(kLeft - 10, y + 16, "end", "expert") + Legend(y + 44);
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{}\" height=\"{}\" "
      "font-family=\"sans-serif\" font-size=\"13\">\n"
      "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
      right + kRight, y + kBottom, body);
}

}  // namespace waybill
