#include "scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace waybill {

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      pager_(options.pages, options.prefix_caching),
      plan_(options.limits, options.vocabulary_size) {}

void Scheduler::Submit(RequestId id, CheckedRequest request) {
  const int choices = request.n;
  ScheduledJob& job =
      jobs_[id] = {.id = id, .request = std::move(request), .open_choices = choices};
  queue_[id] = &job;
  open_choices_ += choices;
}

void Scheduler::Interrupt(RequestId id, const Finish& finish, std::vector<Update>& updates) {
  const auto job = jobs_.find(id);
  if (job == jobs_.end()) return;
  EndChoices(job->second, finish, updates);
  RemoveFinished();
}

SchedulerStats Scheduler::Stats() const {
  SchedulerStats stats = totals_;
  stats.queued_requests = static_cast<int>(queue_.size());
  stats.running = pager_.resident_sequences();
  stats.waiting = open_choices_ - stats.running;
  stats.held_pages = pager_.cache().size() - pager_.cache().available();
  return stats;
}

const Step& Scheduler::Plan() {
  plan_.Clear();
  pager_.BeginStep();
  newly_started_.clear();
  GrowResidents();  // First, so that nothing in the step is pre-empted afterwards.
  if (AddResidents()) StartOthers();
  return plan_.step();
}

// The oldest resident always survives: alone, any sequence fits the pool.
void Scheduler::GrowResidents() {
  for (const auto& sequence : active_) {
    while (sequence->resident() && !pager_.TryToGrow(*sequence)) FreeSomePages();
  }
}

void Scheduler::FreeSomePages() {
  if (DropStems()) return;
  const auto youngest = std::find_if(active_.rbegin(), active_.rend(),
                                     [](const auto& sequence) { return sequence->resident(); });
  pager_.Evict(**youngest);
  ++totals_.preemptions;
}

bool Scheduler::DropStems() {
  bool dropped = !queue_.empty() && pager_.DropStem(*queue_.begin()->second);
  for (const auto& sequence : active_) dropped |= pager_.DropStem(sequence->job());
  return dropped;
}

// Ranges of one go first, so that no prompt delays a token. True if everything fitted.
bool Scheduler::AddResidents() {
  bool all_fit = true;
  for (const auto& sequence : active_) {
    if (sequence->resident() && sequence->uncomputed() == 1) all_fit &= plan_.Add(*sequence);
  }
  for (const auto& sequence : active_) {
    if (!sequence->resident() || sequence->uncomputed() == 1) continue;
    all_fit &= plan_.Add(*sequence);
    pager_.Claim(*sequence);
  }
  return all_fit;
}

// In order of arrival, or short prompts would starve a long one. A sequence is passed over only
// while another computes what it needs.
void Scheduler::StartOthers() {
  for (size_t i = 0; plan_.HasRoom() && (i < active_.size() || ActivateNextChoice()); ++i) {
    Sequence& sequence = *active_[i];
    if (sequence.resident()) continue;
    Pager::Start start = pager_.TryToStart(sequence, plan_.copies());
    if (start == Pager::Start::kNoRoom && pager_.resident_sequences() == 0 && DropStems()) {
      start = pager_.TryToStart(sequence, plan_.copies());
    }
    if (start == Pager::Start::kNoRoom) return;
    if (start == Pager::Start::kWaitsForAnother) continue;
    NoteStart(sequence);
    if (!plan_.Add(sequence)) return;
    pager_.Claim(sequence);
  }
}

bool Scheduler::ActivateNextChoice() {
  if (queue_.empty() || std::ssize(active_) == options_.limits.ranges) return false;
  ScheduledJob& job = *queue_.begin()->second;
  active_.push_back(std::make_unique<Sequence>(job, job.sequences_made++,
                                               RouteRecord(options_.moe_layers, options_.top_k)));
  if (job.sequences_made == job.request.n) queue_.erase(queue_.begin());
  return true;
}

void Scheduler::NoteStart(const Sequence& sequence) {
  ScheduledJob& job = sequence.job();
  if (job.cached_tokens) return;
  job.cached_tokens = sequence.residence().computed;
  totals_.prompt_tokens += sequence.size();
  totals_.cached_tokens += *job.cached_tokens;
  newly_started_.push_back(job.id);
}

void Scheduler::Commit(const StepResult& result, std::vector<Update>& updates) {
  for (const StepPlan::Entry& entry : plan_.entries()) {
    // The failure of a sibling ends it too.
    if (!entry.sequence->finished()) CommitEntry(entry, result, updates);
  }
  RemoveFinished();
}

void Scheduler::CommitEntry(const StepPlan::Entry& entry, const StepResult& result,
                            std::vector<Update>& updates) {
  Sequence& sequence = *entry.sequence;
  if (std::ranges::any_of(result.draws.subspan(entry.draws.first, entry.draws.count),
                          [](const DrawResult& draw) { return draw.token == kNoToken; })) {
    pager_.Withdraw(sequence);
    EndChoices(sequence.job(),
               {.reason = FinishReason::kError,
                .error = "the model's logits for this request are not finite; check the weights"},
               updates);
    return;
  }

  int& computed = sequence.residence().computed;
  const size_t row_size = Product(options_.moe_layers, options_.top_k);
  sequence.routes().Record(
      computed, result.routes.subspan(entry.rows.first * row_size, entry.rows.count * row_size));
  computed += entry.rows.count;
  pager_.Share(sequence);

  for (int i = entry.draws.first; i < entry.draws.first + entry.draws.count; ++i) {
    if (plan_.step().draws[i].forced != kNoToken) {
      sequence.AddPromptScore(plan_.ReadDraw(i, result));
    } else {
      sequence.Accept(plan_.ReadDraw(i, result), options_.vocabulary);
      ++totals_.generated_tokens;
    }
  }
  if (sequence.uncomputed() == 0) sequence.FinishWithoutOutput();
  Report(sequence, updates);
}

void Scheduler::Report(Sequence& sequence, std::vector<Update>& updates) {
  if (sequence.HasUpdate()) updates.push_back(sequence.TakeUpdate());
  if (!sequence.finished()) return;
  pager_.Evict(sequence);
  --open_choices_;
  if (--sequence.job().open_choices == 0) ended_jobs_.push_back(sequence.job().id);
}

void Scheduler::EndChoices(ScheduledJob& job, const Finish& finish, std::vector<Update>& updates) {
  for (const auto& sequence : active_) {
    if (&sequence->job() != &job || sequence->finished()) continue;
    sequence->Interrupt(finish);
    Report(*sequence, updates);
  }
  if (queue_.erase(job.id) == 0) return;
  for (int choice = job.sequences_made; choice < job.request.n; ++choice) {
    updates.push_back({.request = job.id,
                       .choice = choice,
                       .cached_tokens = job.cached_tokens.value_or(0),
                       .finish = finish});
  }
  open_choices_ -= job.open_choices;
  ended_jobs_.push_back(job.id);
}

void Scheduler::RemoveFinished() {
  std::erase_if(active_, [](const auto& sequence) { return sequence->finished(); });
  for (RequestId id : ended_jobs_) {
    pager_.DropStem(jobs_.at(id));
    jobs_.erase(id);
  }
  ended_jobs_.clear();
}

}  // namespace waybill
