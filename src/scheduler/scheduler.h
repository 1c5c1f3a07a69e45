#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/step.h"
#include "scheduler/checked_request.h"
#include "scheduler/draft_controller.h"
#include "scheduler/pager.h"
#include "scheduler/sequence.h"
#include "scheduler/step_plan.h"
#include "text/vocabulary.h"

namespace waybill {

struct SchedulerOptions {
  // `ranges` is the most choices served at once. Any one draw must fit in an empty step, and a
  // sequence of `context` positions in the pool.
  StepLimits limits;
  int pages = 0;
  bool prefix_caching = true;
  int vocabulary_size = 0;
  const Vocabulary* vocabulary = nullptr;  // For stop strings.
  int moe_layers = 0;                      // 0 records no routes.
  int top_k = 0;
  SpeculationOptions speculation;
};

struct SchedulerStats {
  // Now.
  int queued_requests = 0;  // Those with a choice whose turn has not come.
  int running = 0;
  int waiting = 0;
  int held_pages = 0;
  // Since the start.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  DraftCounts drafts;
};

// Decides what each step holds and what becomes of its results. It has no thread, clock or model.
// Choices are served in order of arrival, and the youngest gives way when pages run out.
//
// Each Plan() must be followed by its Commit() before any other call that changes the scheduler.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerOptions& options);
  Scheduler(const Scheduler&) = delete;  // Its sequences refer to its options.
  Scheduler& operator=(const Scheduler&) = delete;

  // Requires an id above all earlier ones.
  void Submit(RequestId id, CheckedRequest request);
  // Ends the request's open choices, if it has any.
  void Interrupt(RequestId id, const Finish& finish, std::vector<Update>& updates);
  void InterruptAll(const Finish& finish, std::vector<Update>& updates);

  // Takes every sequence's pages. They keep their records, and recompute when they next run.
  void Retract();
  // No page that exists now will be found again.
  void FlushCache() { pager_.WithdrawAll(); }
  // The weights have changed. Choices with output keep it and their pages, and the others start
  // again. Nothing that the old weights computed reaches another choice.
  void NoteNewWeights();
  // Names the weights from now on, after sending the tokens that were drawn under the last name.
  void SetWeightVersion(std::string version, std::vector<Update>& updates);

  // While held, no further choice gets its turn. Those that have had it run to their ends.
  void HoldAdmission(bool held) { admission_held_ = held; }

  bool Idle() const { return admission_held_ ? active_.empty() : jobs_.empty(); }
  // Has at least one row, and is valid until the next. Requires that the scheduler is not idle.
  const Step& Plan();
  // The requests whose first step that is.
  const std::vector<RequestId>& newly_started() const { return newly_started_; }
  // Whether that step runs nothing but each sequence's last token and its drafts.
  bool only_decodes() const;
  // Optional: what Commit() can have done before there is a result.
  void PrepareCommit();
  void Commit(const StepResult& result, std::vector<Update>& updates);

  // Whether the number of drafts follows from the news, which must then pass after every step.
  bool adapts_drafts() const { return controller_.has_value(); }
  // Of the last Commit(), if there has been one since the last call. `seconds` is the whole step's.
  DraftNews TakeDraftNews(double seconds);
  // This scheduler's news, or the sum over all that step together.
  void AdaptDrafts(const DraftNews& news) { wanted_drafts_ = controller_->Follow(news); }

  SchedulerStats Stats() const;

 private:
  void GrowResidents();
  void FreeSomePages();
  bool DropStems();
  int DecodingSequences() const;
  void ChooseDraftCount();
  bool Advance(Sequence& sequence);
  bool AddResidents();
  void StartOthers();
  bool ActivateNextChoice();
  std::unique_ptr<Sequence> MakeSequence(ScheduledJob& job, int choice) const;
  void NoteStart(const Sequence& sequence);

  void CommitEntry(const StepPlan::Entry& entry, const StepResult& result,
                   std::vector<Update>& updates);
  std::optional<int> TakeDraws(const StepPlan::Entry& entry, const StepResult& result);
  void CountDrafts(Sequence& sequence, int proposed, int accepted);
  void Send(Update update, std::vector<Update>& updates) const;
  void Report(Sequence& sequence, std::vector<Update>& updates);
  void EndChoices(ScheduledJob& job, const Finish& finish, std::vector<Update>& updates);
  void RemoveFinished();

  SchedulerOptions options_;
  Pager pager_;
  StepPlan plan_;
  std::optional<DraftController> controller_;  // None if the count is fixed.
  DraftNews news_;
  int wanted_drafts_ = 0;
  int draft_count_ = 0;  // Of the step in hand.
  std::map<RequestId, ScheduledJob> jobs_;
  std::map<RequestId, ScheduledJob*> queue_;  // The jobs with choices that are not sequences yet.
  // Oldest first, and at most limits.ranges. Those that are not resident hold no pages.
  std::vector<std::unique_ptr<Sequence>> active_;
  std::vector<RequestId> newly_started_;
  std::vector<RequestId> ended_jobs_;
  int open_choices_ = 0;
  bool admission_held_ = false;
  std::string weight_version_ = kFirstWeightVersion;
  SchedulerStats totals_;
};

}  // namespace waybill
