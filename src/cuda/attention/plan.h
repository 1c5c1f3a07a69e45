// Cuts a step's attention into tasks, on the host.
#pragma once

#include <span>
#include <vector>

#include "cuda/attention/attention.h"
#include "device/step.h"

namespace waybill::cuda {

// The partials of split rows that one step can hold. Ranges beyond that are left whole.
int MaxPartials(const Heads& heads, const StepLimits& limits);

int MaxAttentionTasks(const Heads& heads, const StepLimits& limits);

class AttentionPlanner {
 public:
  AttentionPlanner(const Heads& heads, const StepLimits& limits, int multiprocessors);

  struct Plan {
    int tasks = 0;
    int gathered_rows = 0;
    int partials = 0;
  };

  // Writes the table's tasks, longest first, its gathered rows and its rows' partials. Ranges that
  // start with the same `pages` read those together; with no pages given, none do.
  Plan Write(std::span<const Range> ranges, std::span<const PageId> pages, int warpgroups,
             const StepTable& table);

 private:
  struct Member {
    Range range;
    int first_row = 0;
    int common_pages = 0;  // With the member before it, in whole segments.
  };

  // Consecutive members, which read their first `pages` together.
  struct Team {
    std::span<const Member> members;
    int pages = 0;
  };

  void Sort(std::span<const PageId> pages);
  Team NextTeam(std::span<const Member> rest) const;
  int64_t Work(const Team& team) const;
  bool TrySplitting(const Team& team);
  void WriteWhole(const Member& member);
  void WriteShares(AttentionTask task, int first_page, int end_page);

  int Queries(const Member& member) const { return member.range.count * heads_.group(); }

  Heads heads_;
  int max_partials_;
  int multiprocessors_;
  std::vector<Member> members_;
  std::vector<Team> teams_;

  // Of the step in hand.
  StepTable table_;
  int tile_ = 0;           // Queries that a block holds.
  int longest_whole_ = 0;  // Pages.
  int share_ = 0;          // The pages of each task of a longer walk.
  Plan plan_;
};

}  // namespace waybill::cuda
