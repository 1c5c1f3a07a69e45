#include "cuda/attention/plan.h"

#include <algorithm>

namespace waybill::cuda {
namespace {

int PagesUpTo(const Range& range, int positions) {
  return CeilDiv(range.first_position + positions, kPageTokens);
}

int PagesOf(const Range& range) { return PagesUpTo(range, range.count); }

// The pages of the whole segments that lie before the range.
std::span<const PageId> SettledPages(const Range& range, std::span<const PageId> pages) {
  return pages.subspan(range.first_page,
                       Product(range.first_position / kSegmentTokens, kSegmentPages));
}

}  // namespace

int MaxPartials(const Heads& heads, const StepLimits& limits) {
  constexpr size_t kBytes = size_t{192} << 20;
  const size_t affordable = std::clamp<size_t>(kBytes / sizeof(float) / heads.width(), 4096, 16384);
  return static_cast<int>(
      std::min(affordable, Product(limits.rows, CeilDiv(limits.context, kSegmentTokens))));
}

int MaxAttentionTasks(const Heads& heads, const StepLimits& limits) {
  return limits.rows * heads.group() / kQueriesPerWarpgroup + limits.ranges +
         MaxPartials(heads, limits);
}

AttentionPlanner::AttentionPlanner(const Heads& heads, const StepLimits& limits,
                                   int multiprocessors)
    : heads_(heads), max_partials_(MaxPartials(heads, limits)), multiprocessors_(multiprocessors) {
  members_.reserve(limits.ranges);
  teams_.reserve(limits.ranges);
}

// Puts members that share pages side by side.
void AttentionPlanner::Sort(std::span<const PageId> pages) {
  const auto settled = [&](const Member& member) { return SettledPages(member.range, pages); };
  std::ranges::sort(members_, std::ranges::lexicographical_compare, settled);
  for (size_t i = 1; i < members_.size(); ++i) {
    const auto own = settled(members_[i]);
    const auto common = std::ranges::mismatch(own, settled(members_[i - 1])).in1 - own.begin();
    members_[i].common_pages = static_cast<int>(common / kSegmentPages * kSegmentPages);
  }
}

AttentionPlanner::Team AttentionPlanner::NextTeam(std::span<const Member> rest) const {
  Team team = {rest.first(1)};
  int queries = Queries(rest[0]);
  int all_pages = PagesOf(rest[0].range);
  int saved = 0;
  for (int next = 1; next < std::ssize(rest); ++next) {
    const int pages = std::min(rest[next].common_pages, next > 1 ? team.pages : INT32_MAX);
    const bool has_better = next + 1 < std::ssize(rest) && rest[next + 1].common_pages > 2 * pages;
    queries += Queries(rest[next]);
    if (queries > tile_ || pages * next <= saved || has_better) break;
    team = {rest.first(next + 1), pages};
    saved = pages * next;
    all_pages += PagesOf(rest[next].range);
  }
  // The rest of each member must then be split, which costs up to a tenth.
  return saved * 8 >= all_pages ? team : Team{rest.first(1)};
}

// In pages that blocks walk for one KV head.
int64_t AttentionPlanner::Work(const Team& team) const {
  int64_t work = team.pages;
  for (const Member& member : team.members) {
    work += int64_t{CeilDiv(Queries(member), tile_)} * (PagesOf(member.range) - team.pages);
  }
  return work;
}

void AttentionPlanner::WriteShares(AttentionTask task, int first_page, int end_page) {
  for (task.first_page = first_page; task.first_page < end_page; task.first_page += share_) {
    task.end_page = std::min(end_page, task.first_page + share_);
    table_.attention_tasks[plan_.tasks++] = task;
  }
}

bool AttentionPlanner::TrySplitting(const Team& team) {
  const Member& lead = team.members.front();
  const bool alone = team.pages == 0;
  if (alone && (Queries(lead) > tile_ || PagesOf(lead.range) <= std::max(longest_whole_, share_))) {
    return false;
  }
  // The task that starts a walk folds its own segments, so the longer it is the better.
  const int opening = alone || team.pages > longest_whole_ ? share_ : team.pages;
  const int opening_pages = alone ? opening : std::min(opening, team.pages);
  const int first_segment = opening_pages / kSegmentPages - 1;
  const auto partials_each = [&](const Member& member) {
    return CeilDiv(PagesOf(member.range), kSegmentPages) - first_segment;
  };
  int needed = 0;
  for (const Member& member : team.members) needed += member.range.count * partials_each(member);
  if (plan_.partials + needed > max_partials_) return false;

  AttentionTask together = {.first_row = plan_.gathered_rows,
                            .first_position = team.pages * kPageTokens,
                            .page_table = lead.range.first_page,
                            .end_page = opening_pages,
                            .split = true,
                            .gathered = true};
  for (const Member& member : team.members) {
    const AttentionTask own = {.first_row = member.first_row,
                               .first_position = member.range.first_position,
                               .end_query = Queries(member),
                               .page_table = member.range.first_page,
                               .split = true};
    WriteShares(own, team.pages, PagesOf(member.range));
    for (int row = member.first_row; row < member.first_row + member.range.count; ++row) {
      table_.rows[row].first_partial = plan_.partials;
      table_.rows[row].first_segment = first_segment;
      plan_.partials += partials_each(member);
      if (!alone) table_.gathered_rows[plan_.gathered_rows++] = row;
    }
    together.end_query += Queries(member);
  }
  if (alone) return true;
  table_.attention_tasks[plan_.tasks++] = together;
  WriteShares(together, opening_pages, team.pages);
  return true;
}

void AttentionPlanner::WriteWhole(const Member& member) {
  const Range& range = member.range;
  for (int i = 0; i < range.count; ++i) table_.rows[member.first_row + i].first_partial = -1;
  for (int first_query = 0; first_query < Queries(member); first_query += tile_) {
    const int end_query = std::min(Queries(member), first_query + tile_);
    table_.attention_tasks[plan_.tasks++] = {
        .first_row = member.first_row,
        .first_position = range.first_position,
        .first_query = first_query,
        .end_query = end_query,
        .page_table = range.first_page,
        .end_page = PagesUpTo(range, CeilDiv(end_query, heads_.group()))};
  }
}

AttentionPlanner::Plan AttentionPlanner::Write(std::span<const Range> ranges,
                                               std::span<const PageId> pages, int warpgroups,
                                               const StepTable& table) {
  table_ = table;
  tile_ = warpgroups * kQueriesPerWarpgroup;
  plan_ = {};
  members_.clear();
  teams_.clear();
  int row = 0;
  for (const Range& range : ranges) {
    members_.push_back({range, row});
    row += range.count;
  }
  if (!pages.empty()) Sort(pages);
  int64_t work = 0;
  for (std::span<const Member> rest = members_; !rest.empty();) {
    const Team& team = teams_.emplace_back(NextTeam(rest));
    work += Work(team) * heads_.kv_count;
    rest = rest.subspan(team.members.size());
  }
  // About three quarters of the SMs can draw all the bandwidth. A walk that would still be running
  // when the rest is done is split, into shares small enough to even out the end.
  longest_whole_ = static_cast<int>(work * 4 / 3 / multiprocessors_);
  share_ = kSegmentPages * static_cast<int>(1 + work / 4 / kSegmentPages / multiprocessors_);
  for (const Team& team : teams_) {
    if (TrySplitting(team)) continue;
    for (const Member& member : team.members) WriteWhole(member);
  }
  std::ranges::sort(std::span(table.attention_tasks, plan_.tasks), std::greater(),
                    [](const AttentionTask& task) { return task.end_page - task.first_page; });
  return plan_;
}

}  // namespace waybill::cuda
