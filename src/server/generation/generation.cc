#include "server/generation/generation.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace waybill {
namespace {

double Seconds(Generation::Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

Generation::Generation(const Services& services, Job job, std::shared_ptr<Responder> responder,
                       Clock::time_point arrival)
    : services_(services),
      job_(std::move(job)),
      arrival_(arrival),
      sender_(std::move(responder), std::move(job_.format), job_.settings.stream,
              job_.prompts.size() * job_.settings.n) {
  job_.settings.trace = services_.trace_writer != nullptr;
  StopConditions& stop = job_.settings.stop;
  std::sort(stop.strings.begin(), stop.strings.end());
  for (std::vector<TokenId>& prompt : job_.prompts) {
    for (int i = 0; i < job_.settings.n; ++i) {
      results_.choices.push_back({.prompt = static_cast<int>(results_.prompts.size())});
      choices_.push_back({.text = ChoiceText(services_.vocabulary, stop, job_.text)});
    }
    results_.prompts.push_back({.tokens = std::move(prompt)});
  }
}

void Generation::Admit() { Raise(&Inbox::admitted); }
void Generation::Abort() { Raise(&Inbox::aborted); }
void Generation::Abandon() { Raise(&Inbox::abandoned); }

void Generation::Raise(bool Inbox::* flag) {
  const std::lock_guard lock(mutex_);
  inbox_.*flag = true;
  WakeLocked();
}

// Runs on the step thread.
void Generation::Deliver(int prompt, Update update) {
  const bool urgent = job_.settings.stream || update.finish;
  const std::lock_guard lock(mutex_);
  inbox_.arrivals.push_back({prompt, std::move(update), Clock::now()});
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
  if (inbox.aborted) admitted_ ? AbortRequests() : Fail(ShuttingDown());
  if (inbox.admitted) Guard([this] { Submit(); });
  for (Arrival& arrival : inbox.arrivals) Guard([this, &arrival] { Absorb(arrival); });
  for (StoreOutcome& outcome : inbox.outcomes) {
    --awaited_;
    if (outcome.error) Fail({500, "the routing trace was not stored: " + *outcome.error});
    Conclude(outcome.choice, std::move(outcome.finish));
  }
  Guard([this] { admitted_&& awaited_ == 0 ? sender_.Finish(results_) : SendNews(); });
}

void Generation::Submit() {
  admitted_ = true;
  if (sender_.ended()) return;
  requests_.reserve(results_.prompts.size());
  for (int prompt = 0; prompt < std::ssize(results_.prompts); ++prompt) {
    Request request = job_.settings;
    request.prompt = results_.prompts[prompt].tokens;
    requests_.push_back(services_.engine.Submit(
        std::move(request), [this, prompt](Update update) { Deliver(prompt, std::move(update)); }));
    awaited_ += job_.settings.n;
  }
}

void Generation::Absorb(Arrival& arrival) {
  Update& update = arrival.update;
  if (update.finish) --awaited_;
  if (update.finish && update.finish->reason == FinishReason::kError) {
    Fail({500, update.finish->error});
  }
  if (sender_.ended()) return;

  PromptResult& prompt = results_.prompts[arrival.prompt];
  if (!update.prompt_scores.empty()) prompt.scores = std::move(update.prompt_scores);
  if (update.choice == 0) prompt.cached_tokens = update.cached_tokens;

  const int index = arrival.prompt * job_.settings.n + update.choice;
  ChoiceResult& choice = results_.choices[index];
  choice.text += choices_[index].text.Push(update.tokens, update.finish);
  std::move(update.tokens.begin(), update.tokens.end(), std::back_inserter(choice.tokens));
  Observe(index, arrival);

  if (!update.finish) {
    sender_.MarkChanged(index);
  } else if (update.trace) {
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
  const std::vector<TokenId>& prompt = results_.prompts[choice.prompt].tokens;
  Rollout rollout{.id = job_.rollout_id,
                  .choice = index,
                  .tokens = prompt,
                  .prompt_tokens = static_cast<int>(prompt.size()),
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
  for (const RequestId request : std::exchange(requests_, {})) services_.engine.Abort(request);
}

void Generation::Guard(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    Fail(CurrentFailure());
  }
}

}  // namespace waybill
