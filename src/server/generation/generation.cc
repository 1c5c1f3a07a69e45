#include "server/generation/generation.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace waybill {
namespace {

double Seconds(Generation::Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

// Before the update's tokens join the choice's.
void NoteWeightVersion(const Update& update, ChoiceResult& choice) {
  if (choice.tokens.empty() || !update.tokens.empty())
    choice.weight_version = update.weight_version;
  if (update.tokens.empty()) return;
  std::vector<WeightVersionSpan>& spans = choice.weight_versions;
  const int start = static_cast<int>(choice.tokens.size());
  if (spans.empty() || spans.back().version != update.weight_version) {
    spans.push_back({.version = update.weight_version, .start = start});
  }
  spans.back().end = start + static_cast<int>(update.tokens.size());
}

}  // namespace

Generation::Generation(const Services& services, Job job, std::shared_ptr<Responder> responder,
                       Clock::time_point arrival)
    : services_(services),
      stream_(job.stream),
      arrival_(arrival),
      budget_(services.max_reply_scores, job.batch.items()),
      sender_(std::move(responder), std::move(job.format), job.stream, job.batch.choices()) {
  for (JobItem& item : job.batch.items()) results_.prompts.push_back({.item = std::move(item)});
  std::unordered_map<std::string_view, int> choices_by_name;
  for (int prompt = 0; prompt < std::ssize(results_.prompts); ++prompt) {
    JobItem& item = results_.prompts[prompt].item;
    StopConditions& stop = item.request.stop;
    std::sort(stop.strings.begin(), stop.strings.end());
    first_choices_.push_back(static_cast<int>(choices_.size()));
    int& rollout_choice = choices_by_name[item.rollout.id];
    for (int i = 0; i < item.request.n; ++i) {
      results_.choices.push_back({.prompt = prompt});
      choices_.push_back({.text = ChoiceText(services_.vocabulary, stop, item.text),
                          .rollout_choice = rollout_choice++});
    }
  }
}

void Generation::Admit() { Raise(&Inbox::admitted); }
void Generation::Abort() { Raise(&Inbox::aborted); }
void Generation::Abandon() { Raise(&Inbox::abandoned); }

void Generation::Abort(size_t prompt) {
  const std::lock_guard lock(mutex_);
  inbox_.aborted_prompts.push_back(prompt);
  WakeLocked();
}

void Generation::Raise(bool Inbox::* flag) {
  const std::lock_guard lock(mutex_);
  inbox_.*flag = true;
  WakeLocked();
}

// Runs on the step thread.
void Generation::Deliver(Update update) {
  const std::lock_guard lock(mutex_);
  inbox_.over_budget |= !budget_.Take(update.tokens);
  const bool urgent = stream_ || update.finish || inbox_.over_budget;
  inbox_.arrivals.push_back({std::move(update), Clock::now()});
  if (urgent) WakeLocked();
}

void Generation::OnWritten() {
  const std::lock_guard lock(mutex_);
  writing_ = false;
  if (std::exchange(news_waits_, false)) WakeLocked();
}

void Generation::WakeLocked() {
  woken_ = true;
  if (std::exchange(working_, true)) return;
  services_.workers.Post([self = shared_from_this()] { self->Work(); });
}

void Generation::Work() {
  std::unique_lock lock(mutex_);
  woken_ = false;
  Inbox inbox = std::exchange(inbox_, {});
  lock.unlock();
  Process(std::move(inbox));
  // `working_` then stays set, so that nothing wakes it again.
  if (admitted_ && awaited_ == 0) return services_.on_end(shared_from_this());
  lock.lock();
  working_ = false;
  if (woken_) WakeLocked();
}

void Generation::Process(Inbox inbox) {
  if (inbox.abandoned) Fail({400, "the client has gone"});
  if (inbox.over_budget) Fail({400, budget_.Excess().what()});
  if (inbox.aborted) admitted_ ? AbortRequests() : Fail(ShuttingDown());
  if (inbox.admitted) Guard([this] { Submit(); });
  for (const size_t prompt : inbox.aborted_prompts) {
    if (!requests_.empty()) services_.engine.Abort(requests_[prompt]);
  }
  for (Arrival& arrival : inbox.arrivals) Guard([this, &arrival] { Absorb(arrival); });
  for (StoreOutcome& outcome : inbox.outcomes) {
    --awaited_;
    if (outcome.error) Fail({500, "the routing trace was not stored: " + *outcome.error});
    Conclude(outcome.choice, std::move(outcome.finish));
  }
  Guard([this] { (admitted_ && awaited_ == 0) ? sender_.Finish(results_) : SendNews(); });
}

void Generation::Submit() {
  admitted_ = true;
  if (sender_.ended()) return;
  std::vector<Request> requests;
  for (const PromptResult& prompt : results_.prompts) {
    Request& request = requests.emplace_back(prompt.item.request);
    request.trace |= services_.trace_writer != nullptr;
    request.stream = stream_;
  }
  requests_ = services_.engine.SubmitAll(std::move(requests),
                                         [this](Update update) { Deliver(std::move(update)); });
  awaited_ += static_cast<int>(choices_.size());
}

void Generation::Absorb(Arrival& arrival) {
  Update& update = arrival.update;
  if (update.finish) --awaited_;
  if (update.finish && update.finish->reason == FinishReason::kError) {
    Fail({500, update.finish->error});
  }
  if (sender_.ended()) return;

  const size_t prompt_index = update.request - requests_.front();
  PromptResult& prompt = results_.prompts[prompt_index];
  if (!update.prompt_scores.empty()) prompt.scores = std::move(update.prompt_scores);
  if (update.choice == 0) prompt.cached_tokens = update.cached_tokens;

  const int index = first_choices_[prompt_index] + update.choice;
  ChoiceResult& choice = results_.choices[index];
  choice.text += choices_[index].text.Push(update.tokens, update.finish);
  NoteWeightVersion(update, choice);
  std::move(update.tokens.begin(), update.tokens.end(), std::back_inserter(choice.tokens));
  if (prompt.item.request.trace) choice.trace = update.trace;
  choice.drafts = update.drafts;
  Observe(index, arrival);

  if (!update.finish) {
    sender_.MarkChanged(index);
  } else if (update.trace && services_.trace_writer) {
    Store(index, std::move(*update.trace), std::move(*update.finish));
  } else {
    Conclude(index, std::move(*update.finish));
  }
}

void Generation::Observe(int index, const Arrival& arrival) {
  const size_t tokens = results_.choices[index].tokens.size();
  std::optional<Clock::time_point>& first_token = choices_[index].first_token;
  if (!first_token && tokens > 0) {
    first_token = arrival.time;
    services_.metrics.ObserveStart(arrival.update.queue_seconds, Seconds(arrival.time - arrival_));
  }
  if (arrival.update.finish && tokens > 1) {
    services_.metrics.ObserveTimePerToken(Seconds(arrival.time - *first_token) / (tokens - 1));
  }
}

void Generation::Store(int index, Trace trace, Finish finish) {
  const ChoiceResult& choice = results_.choices[index];
  const PromptResult& prompt = results_.PromptOf(index);
  Rollout rollout{.id = prompt.item.rollout.id,
                  .choice = choices_[index].rollout_choice,
                  .tokens = prompt.tokens(),
                  .prompt_tokens = static_cast<int>(prompt.tokens().size()),
                  .weight_versions = choice.weight_versions,
                  .trace = std::move(trace)};
  for (const ScoredToken& scored : choice.tokens) rollout.tokens.push_back(scored.token);
  services_.trace_writer->Submit(std::move(rollout), [this, index, finish = std::move(finish)](
                                                         std::optional<std::string> error) {
    const std::lock_guard lock(mutex_);
    inbox_.outcomes.push_back({index, finish, std::move(error)});
    WakeLocked();
  });
  ++awaited_;
}

void Generation::Conclude(int index, Finish finish) {
  if (sender_.ended()) return;
  if (finish.reason != FinishReason::kAbort) {
    services_.metrics.ObserveSuccess(Seconds(Clock::now() - arrival_));
  }
  results_.choices[index].finish = std::move(finish);
  sender_.MarkChanged(index);
}

// While a client is slow, its news gathers in `results_` and takes no further room.
void Generation::SendNews() {
  if (!sender_.has_news()) return;
  {
    const std::lock_guard lock(mutex_);
    news_waits_ = std::exchange(writing_, true);
    if (news_waits_) return;
  }
  sender_.SendNews(results_, [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->OnWritten();
  });
}

void Generation::Fail(const Failure& failure) {
  sender_.Fail(failure);
  AbortRequests();
}

void Generation::AbortRequests() {
  if (requests_.empty() || std::exchange(aborted_, true)) return;
  for (const RequestId request : requests_) services_.engine.Abort(request);
}

void Generation::Guard(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    Fail(CurrentFailure());
  }
}

}  // namespace waybill
