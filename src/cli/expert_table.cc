#include "cli/expert_table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace waybill {
namespace {

constexpr size_t kLineWidth = 100;
constexpr size_t kTokenWidth = 16;
constexpr std::string_view kGap = "   ";

// Quoted and escaped, so that spaces, control characters and stray bytes show.
std::string Label(std::string_view bytes) {
  return fmt::format("{:<{}.{}}", fmt::format("{:?}", bytes), kTokenWidth, kTokenWidth);
}

}  // namespace

std::string ExpertTable(std::span<const TokenRoutes> tokens, std::span<const int> layers,
                        int experts, int top_k) {
  const size_t digits = fmt::formatted_size("{}", experts - 1);
  const size_t cell_width =
      std::max(top_k * (digits + 1) - 1, fmt::formatted_size("layer {}", layers.back()));
  const size_t per_table =
      std::max<size_t>(1, (kLineWidth - kTokenWidth) / (kGap.size() + cell_width));

  std::string table;
  const auto add_cell = [&](const std::string& text) {
    table += fmt::format("{}{:>{}}", kGap, text, cell_width);
  };
  for (size_t first = 0; first < layers.size(); first += per_table) {
    const size_t end = std::min(first + per_table, layers.size());
    table += fmt::format("{}{:<{}}", first == 0 ? "" : "\n", "token", kTokenWidth);
    for (size_t layer = first; layer < end; ++layer)
      add_cell(fmt::format("layer {}", layers[layer]));
    table +=
        '\n' + std::string(kTokenWidth + (end - first) * (kGap.size() + cell_width), '-') + '\n';
    for (const TokenRoutes& token : tokens) {
      table += Label(token.bytes);
      for (size_t layer = first; layer < end; ++layer) {
        add_cell(fmt::format("{:>{}}", fmt::join(token.experts.subspan(layer * top_k, top_k), " "),
                             digits));
      }
      table += '\n';
    }
  }
  return table;
}

}  // namespace waybill
