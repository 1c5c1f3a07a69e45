#pragma once

#include <span>
#include <string>
#include <vector>

namespace waybill {

using Row = std::vector<double>;
using Rows = std::vector<Row>;

Rows Split(const std::vector<float>& values, size_t width);

// Bounds on rows' relative L2 errors. The defaults ask for equality.
struct Tolerance {
  double median = 0;  // Applies from 20 rows on.
  double worst = 0;
};

// Empty if the rows are close. Otherwise one line of summary, then a few that locate the fault.
// `labels`, if given, name the rows.
std::string Mismatch(const Rows& actual, const Rows& expected, const Tolerance& tolerance,
                     std::span<const std::string> labels = {});

// The mismatches of one test. Only the first is kept in full, so that a failure does not flood.
class Mismatches {
 public:
  // Ignores an empty one.
  void Add(const std::string& context, const std::string& mismatch);

  bool empty() const { return text_.empty(); }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace waybill
