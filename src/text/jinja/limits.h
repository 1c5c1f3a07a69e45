// A template's variables come from clients, so its stack, its loops and each value are bounded.
// budget.h bounds their sum.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "text/jinja/budget.h"
#include "text/jinja/error.h"

namespace waybill::jinja {

constexpr size_t kMaxStringBytes = size_t{128} << 20;  // The output too.
constexpr size_t kMaxItems = size_t{1} << 20;
constexpr int kMaxRangeItems = 100'000;  // As in Jinja's sandbox.
constexpr int kMaxValueDepth = 256;
constexpr int kMaxSyntaxDepth = 200;        // Of brackets and blocks.
constexpr int kMaxEvaluationDepth = 1'000;  // Of operators, blocks and macro calls.
constexpr int kMaxSteps = 10'000'000;       // Loop iterations and macro calls, in all.

inline void CheckStringBytes(size_t bytes) {
  if (bytes > kMaxStringBytes) Fail("a string is longer than {} MiB", kMaxStringBytes >> 20);
}

inline void CheckItems(size_t items) {
  if (items > kMaxItems) Fail("a list has more than {} items", kMaxItems);
}

inline void CheckValueDepth(size_t depth) {
  if (depth > kMaxValueDepth) Fail("a value is nested more than {} deep", kMaxValueDepth);
}

inline void Append(std::string& text, std::string_view more) {
  CheckStringBytes(text.size() + more.size());
  SpendOnBytes(more.size());
  text += more;
}

}  // namespace waybill::jinja
