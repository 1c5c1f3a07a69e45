#include "benchmark/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ostream>
#include <utility>

namespace waybill {
namespace {

void PrintList(std::ostream& out, const std::vector<Figure>& figures) {
  for (const Figure& figure : figures) out << fmt::format("{:<28}{}\n", figure.name, figure.json);
  out << '\n' << std::flush;
}

// A slow machine's rates are small, and keep four digits all the same.
std::string Format(double value, int decimals) {
  if (!std::isfinite(value)) return "null";
  if (decimals > 0 && value != 0) {
    decimals = std::max(decimals, 3 - static_cast<int>(std::floor(std::log10(std::abs(value)))));
  }
  return fmt::format("{:.{}f}", value, decimals);
}

}  // namespace

double Quantile(std::vector<double> values, double share) {
  if (values.empty()) return NAN;
  const auto place = values.begin() + std::lround(share * (std::ssize(values) - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

Figure::Figure(std::string_view figure_name, double value, int decimals)
    : name(figure_name), json(Format(value, decimals)) {}

Figure::Figure(std::string_view figure_name, std::string_view text)
    : name(figure_name), json(fmt::format("{:?}", text)) {}

Report::Report(std::ostream& out, bool json, std::vector<Figure> setup)
    : out_(out), json_(json), setup_(std::move(setup)) {
  if (!json_) PrintList(out_, setup_);
}

void Report::AddRow(const std::vector<Figure>& row) {
  if (json_) return AddList(row);
  std::string heading;
  std::string cells;
  for (const Figure& figure : row) {
    const size_t width = std::max<size_t>(figure.name.size(), 9) + 2;
    heading += fmt::format("{:>{}}", figure.name, width);
    cells += fmt::format("{:>{}}", figure.json, width);
  }
  if (!std::exchange(has_heading_, true)) out_ << heading << '\n';
  out_ << cells << '\n' << std::flush;
}

void Report::AddList(const std::vector<Figure>& figures) {
  if (!json_) return PrintList(out_, figures);
  std::string members;
  for (const std::vector<Figure>& part : {setup_, figures}) {
    for (const Figure& figure : part) {
      members += fmt::format("{}\"{}\": {}", members.empty() ? "" : ", ", figure.name, figure.json);
    }
  }
  out_ << '{' << members << "}\n" << std::flush;
}

}  // namespace waybill
