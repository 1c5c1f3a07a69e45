#include "scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace waybill {

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options),
      pager_(options.pages, options.prefix_caching),
      plan_(options.limits, options.vocabulary_size) {
  const SpeculationOptions& speculation = options.speculation;
  if (speculation.drafts > 0 && speculation.adaptive) {
    controller_.emplace(speculation.drafts);
  } else {
    wanted_drafts_ = speculation.drafts;
  }
}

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

void Scheduler::InterruptAll(const Finish& finish, std::vector<Update>& updates) {
  for (auto& [id, job] : jobs_) EndChoices(job, finish, updates);
  RemoveFinished();
}

void Scheduler::Retract() {
  DropStems();
  for (const auto& sequence : active_) pager_.Evict(*sequence);
}

void Scheduler::NoteNewWeights() {
  DropStems();
  FlushCache();
  for (auto& sequence : active_) {
    if (sequence->generated() > 0) {
      pager_.Outdate(*sequence);
    } else {
      pager_.Evict(*sequence);
      sequence = MakeSequence(sequence->job(), sequence->choice());
    }
  }
}

void Scheduler::SetWeightVersion(std::string version, std::vector<Update>& updates) {
  for (const auto& sequence : active_) {
    if (sequence->has_unsent_tokens()) Send(sequence->TakeUpdate(), updates);
  }
  weight_version_ = std::move(version);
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
  if (options_.speculation.drafts > 0) ChooseDraftCount();
  if (AddResidents()) StartOthers();
  return plan_.step();
}

bool Scheduler::only_decodes() const {
  return std::ranges::all_of(plan_.entries(), &StepPlan::Entry::decoding);
}

DraftNews Scheduler::TakeDraftNews(double seconds) {
  news_.seconds = seconds;
  news_.next_batch = DecodingSequences();
  return std::exchange(news_, {});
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

int Scheduler::DecodingSequences() const {
  return static_cast<int>(
      std::ranges::count_if(active_, [](const auto& sequence) { return sequence->decoding(); }));
}

void Scheduler::ChooseDraftCount() {
  const int batch = DecodingSequences();
  // No sequence's drafts may take the row of another's token.
  const int rows_each = std::min(options_.limits.rows, options_.limits.draws) / std::max(batch, 1);
  draft_count_ = std::min(wanted_drafts_, std::max(rows_each - 1, 0));
}

// Drafts make do with the pages that are free, and pre-empt nobody.
bool Scheduler::Advance(Sequence& sequence) {
  const int new_drafts = std::min(draft_count_, options_.speculation.model_drafts);
  if (sequence.decoding()) sequence.SettleDrafts(draft_count_);
  const int end = sequence.size() + static_cast<int>(sequence.residence().drafts.size());
  pager_.Reserve(sequence, std::min(end + new_drafts, options_.limits.context));
  return plan_.Add(sequence, new_drafts);
}

// Ranges of one go first, so that no prompt delays a token. True if everything fitted.
bool Scheduler::AddResidents() {
  bool all_fit = true;
  for (const auto& sequence : active_) {
    if (sequence->resident() && sequence->uncomputed() == 1) all_fit &= Advance(*sequence);
  }
  for (const auto& sequence : active_) {
    if (!sequence->resident() || sequence->uncomputed() == 1) continue;
    all_fit &= Advance(*sequence);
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
    if (!Advance(sequence)) return;
    pager_.Claim(sequence);
  }
}

bool Scheduler::ActivateNextChoice() {
  if (admission_held_) return false;
  if (queue_.empty() || std::ssize(active_) == options_.limits.ranges) return false;
  ScheduledJob& job = *queue_.begin()->second;
  active_.push_back(MakeSequence(job, job.sequences_made++));
  if (job.sequences_made == job.request.n) queue_.erase(queue_.begin());
  return true;
}

std::unique_ptr<Sequence> Scheduler::MakeSequence(ScheduledJob& job, int choice) const {
  return std::make_unique<Sequence>(job, choice, RouteRecord(options_.moe_layers, options_.top_k),
                                    options_.limits.context, options_.speculation);
}

void Scheduler::NoteStart(const Sequence& sequence) {
  ScheduledJob& job = sequence.job();
  if (job.cached_tokens) return;
  job.cached_tokens = sequence.residence().sealed_pages * kPageTokens;
  totals_.prompt_tokens += sequence.size();
  totals_.cached_tokens += *job.cached_tokens;
  newly_started_.push_back(job.id);
}

void Scheduler::PrepareCommit() {
  for (const StepPlan::Entry& entry : plan_.entries()) {
    entry.sequence->routes().Prepare(entry.sequence->residence().computed + entry.rows.count);
  }
}

void Scheduler::Commit(const StepResult& result, std::vector<Update>& updates) {
  news_ = {.only_decodes = only_decodes()};
  for (const StepPlan::Entry& entry : plan_.entries()) {
    // The failure of a sibling ends it too.
    if (!entry.sequence->finished()) CommitEntry(entry, result, updates);
  }
  RemoveFinished();
}

void Scheduler::CommitEntry(const StepPlan::Entry& entry, const StepResult& result,
                            std::vector<Update>& updates) {
  Sequence& sequence = *entry.sequence;
  const bool has_output = sequence.generated() > 0;
  const std::optional<int> accepted = TakeDraws(entry, result);
  if (!accepted) {
    pager_.Withdraw(sequence);
    EndChoices(sequence.job(),
               {.reason = FinishReason::kError,
                .error = "the model's logits for this request are not finite; check the weights"},
               updates);
    return;
  }

  // What rejected drafts left in the pages lies beyond `computed`, and is written over.
  Residence& residence = sequence.residence();
  const int rows = entry.rows.count - entry.verified + *accepted;
  const size_t row_size = Product(options_.moe_layers, options_.top_k);
  sequence.routes().Record(residence.computed,
                           result.routes.subspan(entry.rows.first * row_size, rows * row_size));
  residence.computed += rows;
  pager_.Share(sequence);

  if (has_output && entry.draws.count > 0) CountDrafts(sequence, entry.verified, *accepted);
  if (entry.decoding) ++news_.runs[*accepted];
  residence.drafts.clear();
  if (entry.proposal >= 0) {
    const size_t count = plan_.step().drafts;
    const auto drafts = result.drafts.subspan(entry.proposal * count, count);
    residence.drafts.assign(drafts.begin(), drafts.end());
  }
  if (!sequence.finished() && sequence.uncomputed() == 0) sequence.FinishWithoutOutput();
  Report(sequence, updates);
}

// Takes the draws up to the first wrong draft or the sequence's end. Returns how many drafts' rows
// that leaves standing, or nothing if one of those draws failed.
std::optional<int> Scheduler::TakeDraws(const StepPlan::Entry& entry, const StepResult& result) {
  Sequence& sequence = *entry.sequence;
  int accepted = 0;
  for (int i = entry.draws.first; i < entry.draws.first + entry.draws.count; ++i) {
    const TokenId token = result.draws[i].token;
    if (token == kNoToken) return std::nullopt;
    if (plan_.step().draws[i].forced != kNoToken) {
      sequence.AddPromptScore(plan_.ReadDraw(i, result));
      continue;
    }
    sequence.Accept(plan_.ReadDraw(i, result), options_.vocabulary);
    ++totals_.generated_tokens;
    if (sequence.finished() || accepted == entry.verified ||
        token != sequence.residence().drafts[accepted]) {
      break;
    }
    ++accepted;
  }
  return accepted;
}

void Scheduler::CountDrafts(Sequence& sequence, int proposed, int accepted) {
  for (DraftCounts* counts : {&sequence.draft_counts(), &totals_.drafts}) {
    ++counts->steps;
    counts->proposed += proposed;
    counts->accepted += accepted;
  }
}

void Scheduler::Send(Update update, std::vector<Update>& updates) const {
  update.weight_version = weight_version_;
  updates.push_back(std::move(update));
}

void Scheduler::Report(Sequence& sequence, std::vector<Update>& updates) {
  if (sequence.HasUpdate()) Send(sequence.TakeUpdate(), updates);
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
    Send({.request = job.id,
          .choice = choice,
          .cached_tokens = job.cached_tokens.value_or(0),
          .finish = finish},
         updates);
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
