#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "replay/trace_writer.h"
#include "server/generation/choice_text.h"
#include "server/generation/job.h"
#include "server/generation/reply_budget.h"
#include "server/generation/reply_sender.h"
#include "server/metrics.h"
#include "server/worker_pool.h"

namespace waybill {

// One job, from its admission to its reply. The step thread, the trace writer and the I/O thread
// only leave notes in its inbox; a worker then does the rest, and never two workers at once.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  using Clock = std::chrono::steady_clock;

  struct Services {
    Engine& engine;
    const Vocabulary& vocabulary;
    uint64_t max_reply_scores;
    TraceWriter* trace_writer;  // Null unless traces are stored.
    Metrics& metrics;
    WorkerPool& workers;
    // Told when the engine and the writer are done with it. It must be kept alive until then.
    std::function<void(const std::shared_ptr<Generation>&)> on_end;
  };

  // `services` must outlive it. Throws as ReplyBudget does.
  Generation(const Services& services, Job job, std::shared_ptr<Responder> responder,
             Clock::time_point arrival);

  // These are thread-safe and brief.

  size_t prompts() const { return results_.prompts.size(); }
  std::string_view id(size_t prompt) const { return results_.prompts[prompt].item.id; }
  // Lets it go to the engine.
  void Admit();
  // Ends the choices with kAbort and their output so far; fails the job if it is not yet admitted.
  void Abort();
  // Likewise for one prompt's choices, if it has been admitted.
  void Abort(size_t prompt);
  // Ends it with no reply and no further trace, which could replace that of the client's retry.
  void Abandon();

 private:
  struct Arrival {
    Update update;
    Clock::time_point time;
  };

  struct StoreOutcome {
    int choice = 0;
    Finish finish;
    std::optional<std::string> error;
  };

  struct Inbox {
    bool admitted = false;
    bool aborted = false;
    bool abandoned = false;
    bool over_budget = false;
    std::vector<size_t> aborted_prompts;
    std::vector<Arrival> arrivals;
    std::vector<StoreOutcome> outcomes;
  };

  struct Choice {
    ChoiceText text;
    int rollout_choice = 0;  // Its number among the choices that share its rollout's name.
    std::optional<Clock::time_point> first_token;
  };

  void Raise(bool Inbox::* flag);
  void Deliver(Update update);
  void OnWritten();
  void WakeLocked();

  void Work();
  void Process(Inbox inbox);
  void Submit();
  void Absorb(Arrival& arrival);
  void Observe(int index, const Arrival& arrival);
  void Store(int index, Trace trace, Finish finish);
  void Conclude(int index, Finish finish);
  void SendNews();
  void Fail(const Failure& failure);
  void AbortRequests();
  // Runs `action`, and fails the job if it throws.
  void Guard(const std::function<void()>& action);

  const Services& services_;
  const bool stream_;
  const Clock::time_point arrival_;

  std::mutex mutex_;
  Inbox inbox_;
  ReplyBudget budget_;
  bool woken_ = false;    // There is work that no worker has taken.
  bool working_ = false;  // Work() is posted or running.
  bool writing_ = false;  // The socket has not yet taken the last events.
  bool news_waits_ = false;

  // For the worker alone.
  Results results_;
  std::vector<Choice> choices_;
  ReplySender sender_;
  std::vector<int> first_choices_;   // Of each prompt.
  std::vector<RequestId> requests_;  // Of each prompt, and consecutive.
  bool aborted_ = false;
  bool admitted_ = false;
  int awaited_ = 0;  // Last updates from the engine, and outcomes from the writer.
};

}  // namespace waybill
