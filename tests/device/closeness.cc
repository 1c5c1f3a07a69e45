#include "closeness.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace waybill {
namespace {

constexpr size_t kRowsForMedian = 20;
constexpr size_t kRowsShown = 3;
constexpr size_t kRunsShown = 6;

double Dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Infinite for a NaN, and for anything but zeros where zeros are expected.
double RelativeError(const Row& actual, const Row& expected) {
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    squares += (actual[i] - expected[i]) * (actual[i] - expected[i]);
  }
  if (std::isnan(squares)) return std::numeric_limits<double>::infinity();
  return squares == 0 ? 0 : std::sqrt(squares / Dot(expected, expected));
}

// Such as "0-127 130 ...".
std::string DescribeRuns(const std::vector<size_t>& indices) {
  std::vector<std::string> runs;
  size_t begin = 0;
  for (; begin < indices.size() && runs.size() < kRunsShown;) {
    size_t last = begin;
    while (last + 1 < indices.size() && indices[last + 1] == indices[last] + 1) ++last;
    runs.push_back(last == begin ? fmt::to_string(indices[begin])
                                 : fmt::format("{}-{}", indices[begin], indices[last]));
    begin = last + 1;
  }
  return fmt::format("{}{}", fmt::join(runs, " "), begin < indices.size() ? " ..." : "");
}

// A gain other than 1 points at a scale, and a pattern in the columns at a layout.
std::string DescribeRow(const Row& actual, const Row& expected, double bound) {
  const double typical = std::sqrt(Dot(expected, expected) / expected.size());
  std::vector<size_t> columns;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= bound * typical)) columns.push_back(i);
  }
  const size_t first = columns.empty() ? 0 : columns.front();
  const size_t shown = std::min<size_t>(4, expected.size() - first);
  return fmt::format(
      "error {:.2g}, gain {:.4g}; {} of {} columns ({}); from there {:.5g}, not {:.5g}",
      RelativeError(actual, expected), Dot(actual, expected) / Dot(expected, expected),
      columns.size(), expected.size(), DescribeRuns(columns),
      fmt::join(std::span(actual).subspan(first, shown), " "),
      fmt::join(std::span(expected).subspan(first, shown), " "));
}

}  // namespace

Rows Split(const std::vector<float>& values, size_t width) {
  Rows rows;
  for (size_t first = 0; first + width <= values.size(); first += width) {
    rows.emplace_back(values.data() + first, values.data() + first + width);
  }
  return rows;
}

std::string Mismatch(const Rows& actual, const Rows& expected, const Tolerance& tolerance,
                     std::span<const std::string> labels) {
  if (expected.empty() || !std::ranges::equal(actual, expected, {}, &Row::size, &Row::size)) {
    return fmt::format("the {} rows do not have the shape of the {} expected", actual.size(),
                       expected.size());
  }
  std::vector<double> errors(expected.size());
  std::ranges::transform(actual, expected, errors.begin(), RelativeError);
  std::vector<double> sorted = errors;
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  const bool has_outlier = sorted.back() > tolerance.worst;
  if (!has_outlier && (median <= tolerance.median || errors.size() < kRowsForMedian)) return "";

  const double bound = has_outlier ? tolerance.worst : tolerance.median;
  std::vector<size_t> bad;
  for (size_t row = 0; row < errors.size(); ++row) {
    if (errors[row] > bound) bad.push_back(row);
  }
  std::string text =
      fmt::format("median error {:.2g} (limit {:g}), worst {:.2g} (limit {:g}); {} of {} rows ({})",
                  median, tolerance.median, sorted.back(), tolerance.worst, bad.size(),
                  errors.size(), DescribeRuns(bad));
  bad.resize(std::min(bad.size(), kRowsShown));
  for (const size_t row : bad) {
    text += fmt::format("\n    {}: {}", labels.empty() ? fmt::format("row {}", row) : labels[row],
                        DescribeRow(actual[row], expected[row], bound));
  }
  return text;
}

void Mismatches::Add(const std::string& context, const std::string& mismatch) {
  if (mismatch.empty()) return;
  const size_t kept = text_.empty() ? mismatch.size() : mismatch.find('\n');
  text_ += fmt::format("\n  {}: {}", context, mismatch.substr(0, kept));
}

}  // namespace waybill
