#include "text/bpe/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace waybill::bpe {
namespace {

struct Range {
  int32_t first;
  int32_t last;
};

// These cover the characters that Unicode 10 to 17 reorder or compose, and none that 9 does.
constexpr auto kAfterUnicode9 = std::to_array<Range>(
    {{0x07fd, 0x07fd},   {0x0897, 0x08d3},   {0x09fe, 0x09fe},   {0x0c3c, 0x0c3c},
     {0x0d3b, 0x0d3c},   {0x0eba, 0x0eba},   {0x1715, 0x1715},   {0x1abf, 0x1aeb},
     {0x1df6, 0x1dfa},   {0xa82c, 0xa82c},   {0x105c9, 0x105e4}, {0x10d24, 0x10f85},
     {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x11382, 0x113d0}, {0x1145e, 0x1145e},
     {0x11839, 0x11a99}, {0x11d42, 0x1612f}, {0x16d63, 0x16ff1}, {0x1e08f, 0x1e6f5}});

bool IsAfterUnicode9(int32_t point) {
  const auto range = std::ranges::lower_bound(kAfterUnicode9, point, {}, &Range::last);
  return range != kAfterUnicode9.end() && range->first <= point;
}

int CombiningClass(int32_t point) { return utf8proc_get_property(point)->combining_class; }

void AppendDecomposed(int32_t point, std::vector<int32_t>& points) {
  std::array<int32_t, 4> parts;  // No canonical decomposition is longer.
  const auto count =
      utf8proc_decompose_char(point, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
  points.insert(points.end(), parts.begin(), parts.begin() + count);
}

// utf8proc's own sort is quadratic in a run of marks.
void SortMarks(std::vector<int32_t>& points) {
  for (auto run = points.begin(); run != points.end();) {
    const auto end = std::find_if(run + 1, points.end(),
                                  [](int32_t point) { return CombiningClass(point) == 0; });
    if (end - run > 1) {
      std::stable_sort(run, end,
                       [](int32_t a, int32_t b) { return CombiningClass(a) < CombiningClass(b); });
    }
    run = end;
  }
}

// Leaves `points` empty.
void MoveComposed(std::vector<int32_t>& points, std::string& text) {
  if (points.empty()) return;
  SortMarks(points);
  points.push_back(0);  // Room for the terminator that utf8proc writes.
  const auto length =
      utf8proc_reencode(points.data(), std::ssize(points) - 1,
                        static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  text.append(reinterpret_cast<const char*>(points.data()), length);
  points.clear();
}

}  // namespace

std::string Nfc(std::string_view text) {
  // Nothing below U+0300 changes, and 0xcc is that character's first byte.
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0xcc; })) return std::string(text);
  std::string normalized;
  std::vector<int32_t> points;
  while (!text.empty()) {
    int32_t point = 0;
    const auto length =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &point);
    if (IsAfterUnicode9(point)) {
      MoveComposed(points, normalized);
      normalized += text.substr(0, length);
    } else {
      AppendDecomposed(point, points);
    }
    text.remove_prefix(length);
  }
  MoveComposed(points, normalized);
  return normalized;
}

}  // namespace waybill::bpe
