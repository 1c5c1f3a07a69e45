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
  };

  StepPlan(const StepLimits& limits, int vocabulary) : limits_(limits), vocabulary_(vocabulary) {}

  const Step& step() const { return step_; }
  const std::vector<Entry>& entries() const { return entries_; }
  std::vector<PageCopy>& copies() { return step_.copies; }
  bool HasRoom() const { return std::ssize(step_.tokens) < limits_.rows; }

  void Clear();
  // Adds as many of a resident sequence's uncomputed positions as the limits allow, with their
  // draws. True if that was all of them.
  bool Add(Sequence& sequence);

  ScoredToken ReadDraw(int index, const StepResult& result) const;

 private:
  bool TryToAddDraw(const Sequence& sequence, int position, int row);

  StepLimits limits_;
  int vocabulary_;
  Step step_;
  std::vector<Entry> entries_;
  int tops_ = 0;
  int kept_sets_ = 0;
};

}  // namespace waybill
