#pragma once

#include <vector>

#include "device/step.h"
#include "scheduler/sequence.h"

namespace waybill {

// A step, and whose its ranges are. Cleared and refilled, so that it soon stops allocating.
class StepPlan {
 public:
  // One for each of the step's ranges.
  struct Entry {
    Sequence* sequence = nullptr;
    Slice rows;
    Slice draws;
    bool decoding = false;
    int verified = 0;   // Its last rows, which are drafts.
    int proposal = -1;  // In Step::proposals.
  };

  StepPlan(const StepLimits& limits, int vocabulary) : limits_(limits), vocabulary_(vocabulary) {}

  const Step& step() const { return step_; }
  const std::vector<Entry>& entries() const { return entries_; }
  std::vector<PageCopy>& copies() { return step_.copies; }
  bool HasRoom() const { return std::ssize(step_.tokens) < limits_.rows; }

  void Clear();
  // Adds as many of a resident sequence's uncomputed positions as the limits allow, with their
  // draws. True if that was all of them. Then, as far as the limits and its pages allow, its drafts
  // follow, and a proposal for `new_drafts`, which must be the same throughout the step.
  bool Add(Sequence& sequence, int new_drafts);

  ScoredToken ReadDraw(int index, const StepResult& result) const;

 private:
  int ReachOf(const Sequence& sequence) const;
  bool TryToAddDraw(const Sequence& sequence, int position, int row);
  void AddDrafts(Entry& entry);
  void TryToPropose(Entry& entry, int end, int drafts);
  void AddSuccessors(const Entry& entry, int first);

  StepLimits limits_;
  int vocabulary_;
  Step step_;
  std::vector<Entry> entries_;
  int tops_ = 0;
  int kept_sets_ = 0;
};

}  // namespace waybill
