#pragma once

#include <array>
#include <map>

#include "device/step.h"

namespace waybill {

// What a step teaches about drafting.
struct DraftNews {
  double seconds = 0;
  bool only_decodes = true;
  std::array<int, kMaxDrafts + 1> runs = {};  // The sequences that accepted so many drafts.
  int next_batch = 0;                         // The sequences that will decode in the next step.

  // Another rank's, of the same step.
  void Add(const DraftNews& other);
};

// Chooses how many drafts a step has, for the most tokens a second. It assumes nothing about the
// device: it learns each count's cost from the times that it is told, and acceptance from results.
//
// A cost is kept as a multiple of a plain step that ran just before, so it survives the growth of
// the contexts. Now and then a probe runs plain steps and then one count, each count in its turn.
// Probes are spaced so that they lose about 1% of the time.
class DraftController {
 public:
  // Requires 1 <= most <= kMaxDrafts.
  explicit DraftController(int most) : most_(most) {}

  // Ends a step and begins the next, by the three calls below. Returns the next one's count.
  int Follow(const DraftNews& news);

  // Begins a step in which `batch` sequences decode.
  int Choose(int batch);
  // Once for each of those sequences.
  void NoteAccepted(int drafts);
  // Only if the step held nothing else.
  void NoteTime(double seconds);

 private:
  struct Cost {
    double ratio = 0;
    int samples = 0;
  };
  // Of batches of about one size.
  struct Bucket {
    std::array<Cost, kMaxDrafts + 1> costs;  // By count.
    int wait = 0;                            // Steps until the next probe.
    int probe_step = 0;
    int probed_count = 1;
  };
  // Of one draft, given that those before it were accepted. Both fade with every step.
  struct Evidence {
    double tried = 0;
    double accepted = 0;
  };

  int NextCount();
  void EndProbe();
  int BestCount() const;
  double CostOf(int count) const;
  double TokensOf(int count) const;

  int most_;
  std::map<int, Bucket> buckets_;
  std::array<Evidence, kMaxDrafts> evidence_;

  // Of the current step.
  Bucket* bucket_ = nullptr;
  int count_ = 0;
  bool has_drafts_ = false;  // The step before made as many as this one verifies.
  bool timed_ = false;

  double plain_seconds_ = 0;  // The shorter of the last two, since a disturbance only ever adds.
  double last_plain_seconds_ = 0;
  int plain_steps_left_ = 0;  // For which that still holds.
};

}  // namespace waybill
