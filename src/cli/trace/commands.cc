#include "cli/trace/commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ostream>
#include <vector>

#include "base/errors.h"
#include "base/files.h"
#include "cli/expert_table.h"
#include "cli/trace/load_picture.h"
#include "cli/trace/stored_trace.h"
#include "text/tokenizer.h"

namespace waybill {
namespace {

namespace fs = std::filesystem;

struct LayerOverlap {
  double mean = 1;  // Over the rows, of the share of a row's experts that both traces have.
  std::optional<size_t> first_difference;
};

LayerOverlap Overlap(const StoredTrace& a, const StoredTrace& b, size_t layer) {
  LayerOverlap overlap;
  const size_t rows = std::min(a.rows, b.rows);
  size_t common = 0;
  for (size_t row = 0; row < rows; ++row) {
    const std::span<const ExpertId> theirs = b.Cell(row, layer);
    for (const ExpertId id : a.Cell(row, layer)) {
      if (std::ranges::find(theirs, id) != theirs.end()) {
        ++common;
      } else if (!overlap.first_difference) {
        overlap.first_difference = row;
      }
    }
  }
  if (rows > 0) overlap.mean = static_cast<double>(common) / static_cast<double>(rows * a.top_k);
  return overlap;
}

void RequireOneShape(const StoredTrace& a, const fs::path& a_path, const StoredTrace& b,
                     const fs::path& b_path) {
  if (a.HasShapeOf(b)) return;
  throw FileError(fmt::format("{} and {} are traces of models with different layers or experts",
                              a_path.string(), b_path.string()));
}

bool DiffPair(const fs::path& a_path, const fs::path& b_path, double threshold, std::ostream& out) {
  const StoredTrace a = ReadStoredTrace(a_path);
  const StoredTrace b = ReadStoredTrace(b_path);
  RequireOneShape(a, a_path, b, b_path);
  out << fmt::format("{:?} has {} rows, and {:?} has {}\n", a_path.string(), a.rows,
                     b_path.string(), b.rows);
  const auto [ours, theirs] = std::ranges::mismatch(a.tokens, b.tokens);
  if (ours != a.tokens.end() && theirs != b.tokens.end()) {
    out << fmt::format("Their tokens differ from position {} on\n", ours - a.tokens.begin());
  }
  bool alike = a.rows == b.rows;
  out << "layer   overlap   first difference\n";
  for (size_t layer = 0; layer < a.moe_layers.size(); ++layer) {
    const auto [mean, row] = Overlap(a, b, layer);
    alike = alike && mean >= threshold;
    out << fmt::format("{:>5}   {:.5f}   ", a.moe_layers[layer], mean);
    out << (row ? fmt::format("row {}: {} against {}\n", *row, a.Cell(*row, layer),
                              b.Cell(*row, layer))
                : "none\n");
  }
  return alike;
}

}  // namespace

void ShowTrace(const TraceOptions& options, const std::optional<fs::path>& model,
               std::ostream& out) {
  const StoredTrace trace = ReadStoredTrace(options.path);
  const std::optional<Tokenizer> tokenizer(model);
  std::vector<std::string> labels(trace.rows);
  std::vector<TokenRoutes> rows(trace.rows);
  for (size_t row = 0; row < trace.rows; ++row) {
    const TokenId token = trace.tokens[row];
    labels[row] =
        tokenizer ? std::string(tokenizer->vocabulary().Bytes(token)) : fmt::format("id {}", token);
    rows[row] = {.bytes = labels[row], .experts = trace.Row(row)};
  }
  out << ExpertTable(rows, trace.moe_layers, trace.experts, static_cast<int>(trace.top_k));
  if (!model) out << "\nAdd --model MODEL to see the tokens as text.\n";
}

bool DiffTraces(const TraceOptions& options, std::ostream& out) {
  const bool stores = IsStore(options.path);
  if (stores && !IsStore(options.other)) {
    throw FileError(fmt::format("{} is a store, but {} is not; name two stores or two traces",
                                options.path, options.other));
  }
  const std::vector<fs::path> folders = TraceFolders(options.path);
  size_t alike = 0;
  for (const fs::path& folder : folders) {
    const fs::path other = stores ? options.other / folder.filename() : fs::path(options.other);
    if (stores && !fs::exists(other)) {
      out << fmt::format("{:?} is missing\n", other.string());
    } else if (DiffPair(folder, other, options.threshold, out)) {
      ++alike;
    }
    out << '\n';
  }
  out << fmt::format("{} of {} match in length, and overlap by {} or more in every layer\n", alike,
                     folders.size(), options.threshold);
  return alike == folders.size();
}

void PlotTraces(const TraceOptions& options, std::ostream& out) {
  const std::vector<fs::path> folders = TraceFolders(options.path);
  const StoredTrace first = ReadStoredTrace(folders.front());
  std::vector<LayerLoad> loads;
  loads.reserve(first.moe_layers.size());
  for (const int layer : first.moe_layers) {
    loads.push_back({.layer = layer, .tokens = std::vector<int64_t>(first.experts)});
  }
  int64_t rows = 0;
  for (const fs::path& folder : folders) {
    const StoredTrace trace = ReadStoredTrace(folder);
    RequireOneShape(first, folders.front(), trace, folder);
    for (size_t row = 0; row < trace.rows; ++row, ++rows) {
      for (size_t layer = 0; layer < loads.size(); ++layer) {
        for (const ExpertId id : trace.Cell(row, layer)) ++loads[layer].tokens[id];
      }
    }
  }
  if (rows == 0) throw FileError(fmt::format("{} has no rows to plot", options.path));
  WriteFile(options.output, LoadPicture(loads, rows, static_cast<int>(first.top_k)));
  out << fmt::format("Drew the experts of {} tokens in {}\n", rows, options.output);
}

}  // namespace waybill
