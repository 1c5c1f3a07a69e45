#pragma once

#include <chrono>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace waybill {

using BenchClock = std::chrono::steady_clock;

inline double SecondsSince(BenchClock::time_point start) {
  return std::chrono::duration<double>(BenchClock::now() - start).count();
}

// The value that `share` of them lie below. NaN if there is none.
double Quantile(std::vector<double> values, double share);

// One named value, as JSON spells it.
struct Figure {
  Figure(std::string_view figure_name, double value, int decimals = 0);
  Figure(std::string_view figure_name, std::string_view text);

  std::string_view name;
  std::string json;
};

// Prints results as they come: for people, the setup and then a table; for scripts, one JSON object
// a line, each with the setup.
class Report {
 public:
  Report(std::ostream& out, bool json, std::vector<Figure> setup);

  // Requires the same names each time.
  void AddRow(const std::vector<Figure>& row);
  // For a lone result, which reads better as a list.
  void AddList(const std::vector<Figure>& figures);

 private:
  std::ostream& out_;
  bool json_;
  std::vector<Figure> setup_;
  bool has_heading_ = false;
};

}  // namespace waybill
