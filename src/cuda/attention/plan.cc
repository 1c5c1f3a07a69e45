#include "cuda/attention/plan.h"

#include <algorithm>

namespace waybill::cuda {
namespace {

int PagesUpTo(const Range& range, int positions) {
  return CeilDiv(range.first_position + positions, kPageTokens);
}

}  // namespace

int MaxAttentionTasks(const Heads& heads, const StepLimits& limits) {
  return limits.rows * heads.group() / kQueriesPerWarpgroup + limits.ranges + kMaxPartials;
}

int PlanAttention(std::span<const Range> ranges, const Heads& heads, int warpgroups,
                  int multiprocessors, RowInfo* rows, AttentionTask* tasks) {
  const int tile = warpgroups * kQueriesPerWarpgroup;
  int64_t work = 0;  // In pages that a block walks.
  for (const Range& range : ranges) {
    work += int64_t{CeilDiv(range.count * heads.group(), tile)} * PagesUpTo(range, range.count);
  }
  work *= heads.kv_count;
  // About three quarters of the SMs can draw all the bandwidth. A range that would still be running
  // when the rest is done is split, into shares small enough to even out the end.
  const int64_t longest_whole = std::max<int64_t>(work * 4 / (3 * multiprocessors), kSegmentPages);
  const int share =
      kSegmentPages * static_cast<int>(1 + work / (4 * multiprocessors * kSegmentPages));

  int count = 0;
  int first_row = 0;
  int partials = 0;
  for (const Range& range : ranges) {
    const int queries = range.count * heads.group();
    const int segments = CeilDiv(PagesUpTo(range, range.count), kSegmentPages);
    const bool split = queries <= tile && PagesUpTo(range, range.count) > longest_whole &&
                       partials + range.count * segments <= kMaxPartials;
    for (int i = 0; i < range.count; ++i) {
      rows[first_row + i].first_partial = split ? partials : -1;
      if (split) partials += segments;
    }
    for (int first_query = 0; first_query < queries; first_query += tile) {
      const int end_query = std::min(queries, first_query + tile);
      const int pages = PagesUpTo(range, CeilDiv(end_query, heads.group()));
      const int step = split ? share : pages;
      for (int page = 0; page < pages; page += step) {
        tasks[count++] = {.first_row = first_row,
                          .first_position = range.first_position,
                          .first_query = first_query,
                          .end_query = end_query,
                          .page_table = range.first_page,
                          .first_page = page,
                          .end_page = std::min(pages, page + step),
                          .split = split};
      }
    }
    first_row += range.count;
  }
  std::sort(tasks, tasks + count, [](const AttentionTask& a, const AttentionTask& b) {
    return a.end_page - a.first_page > b.end_page - b.first_page;
  });
  return count;
}

}  // namespace waybill::cuda
