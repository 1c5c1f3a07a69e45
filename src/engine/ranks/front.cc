// One engine for many ranks. Rank 0's own is reached by messages too, so all are treated alike.
#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "engine/admission.h"
#include "engine/ranks/balancer.h"
#include "engine/ranks/messages.h"
#include "engine/ranks/ranks.h"
#include "engine/ranks/service.h"
#include "engine/recipients.h"

namespace waybill {
namespace {

EngineInfo ForAllRanks(EngineInfo info, int ranks) {
  info.max_num_seqs *= ranks;
  info.max_total_tokens *= ranks;
  return info;
}

int PrefixPages(const EngineInfo& info) {
  return info.options.prefix_caching ? static_cast<int>(info.max_total_tokens / kPageTokens) : 0;
}

void Add(EngineStats& sum, const EngineStats& rank) {
  using Stats = EngineStats;
  for (const auto count :
       {&Stats::prompt_tokens, &Stats::cached_tokens, &Stats::generated_tokens, &Stats::preemptions,
        &Stats::steps, &Stats::rows, &Stats::decode_steps, &Stats::decode_rows}) {
    sum.*count += rank.*count;
  }
  for (const auto amount : {&Stats::cache_usage, &Stats::step_seconds, &Stats::device_seconds,
                            &Stats::decode_seconds}) {
    sum.*amount += rank.*amount;
  }
  for (const auto count : {&DraftCounts::steps, &DraftCounts::proposed, &DraftCounts::accepted}) {
    sum.drafts.*count += rank.drafts.*count;
  }
  for (const int stage : {0, 1}) sum.sent_bytes[stage] += rank.sent_bytes[stage];
  sum.running += rank.running;
  sum.last_step_rows += rank.last_step_rows;
  sum.last_step_seconds = std::max(sum.last_step_seconds, rank.last_step_seconds);
}

class Front final : public Engine {
 public:
  Front(std::unique_ptr<Engine> own, std::shared_ptr<Group> group)
      : group_(std::move(group)),
        own_(std::move(own)),
        service_(*own_, *group_),
        info_(ForAllRanks(own_->info(), group_->ranks())),
        admission_(info_),
        balancer_(group_->ranks(), PrefixPages(own_->info()), own_->info().max_num_seqs),
        stats_(group_->ranks()),
        expert_tokens_(group_->ranks(), own_->ExpertTokens()),
        reports_(group_->Subscribe(Topic::kReport,
                                   [this](int from, const std::string& text) {
                                     Absorb(from, wire::Decode<RankReport>(text));
                                   })),
        failure_(group_->Subscribe(Topic::kFailed,
                                   [this](int, const std::string& cause) { EndAll(cause); })) {}

  ~Front() override {
    std::unique_lock lock(mutex_);
    closed_ = true;
    for (const auto& [id, request] : requests_) Send(request.rank, {Order::Kind::kAbort, id});
    emptied_.wait(lock, [this] { return requests_.empty(); });
    group_->SendToAll(Topic::kOrder, wire::Encode(Order{Order::Kind::kDismiss}));
  }

  const EngineInfo& info() const override { return info_; }
  std::vector<RequestId> SubmitAll(std::vector<Request> requests, UpdateSink sink) override;
  void Abort(RequestId id) override;
  void HoldAdmission(bool held) override {
    const Order order{held ? Order::Kind::kHold : Order::Kind::kAdmit};
    group_->SendToAll(Topic::kOrder, wire::Encode(order));
  }
  control::Outcome Control(const control::Command& command,
                           const std::stop_token& shutdown) override {
    return own_->Control(command, shutdown);
  }
  control::State state() const override { return own_->state(); }
  EngineStats Stats() const override;
  std::vector<int64_t> ExpertTokens() const override;
  std::optional<std::string> Fault() const override { return own_->Fault(); }

 private:
  enum class Progress : uint8_t { kWaiting, kBegun, kEnded };
  struct OpenRequest {
    int rank = 0;
    UpdateSink sink;
    std::vector<Progress> choices;
    int waiting = 0, open = 0;  // Counts of those.
  };

  void Send(int rank, const Order& order) {
    group_->Send(rank, Topic::kOrder, wire::Encode(order));
  }
  void Absorb(int from, RankReport report);
  void Deliver(Update update);
  void EndAll(const std::string& cause);

  const std::shared_ptr<Group> group_;
  const std::unique_ptr<Engine> own_;
  RankService service_;
  const EngineInfo info_;
  Admission admission_;

  mutable std::mutex mutex_;  // Guards this group, and is never held during a sink.
  std::condition_variable emptied_;
  Balancer balancer_;
  std::unordered_map<RequestId, OpenRequest> requests_;  // Only the group's thread removes any.
  RequestId last_id_ = 0;
  size_t waiting_requests_ = 0;  // Those with a choice that has sent nothing yet.
  int open_choices_ = 0;
  std::vector<EngineStats> stats_;  // These two are by rank.
  std::vector<std::vector<int64_t>> expert_tokens_;
  bool closed_ = false;

  Group::Subscription reports_, failure_;
};

std::vector<RequestId> Front::SubmitAll(std::vector<Request> requests, UpdateSink sink) {
  if (const auto fault = Fault()) throw EngineFailedError(*fault);
  std::vector<std::vector<uint64_t>> prefix_keys;
  prefix_keys.reserve(requests.size());
  for (Request& request : requests) {
    // Seeds are drawn here, so that they do not depend on the choice of rank.
    request.sampling.seed = admission_.Check(request).sampling.seed;
    prefix_keys.push_back(Balancer::PrefixKeys(request.prompt, request.cache_salt));
  }
  const std::lock_guard lock(mutex_);
  if (const auto cause = group_->failure()) throw EngineFailedError(FailureMessage(*cause));
  if (closed_) throw EngineFailedError("the engine is shutting down");
  admission_.CheckRoom(waiting_requests_, requests.size());
  std::vector<RequestId> ids;
  for (Request& request : requests) {
    const int n = request.n;
    const int rank = balancer_.Assign(prefix_keys[ids.size()], n);
    requests_[ids.emplace_back(++last_id_)] = {rank, sink, std::vector<Progress>(n), n, n};
    ++waiting_requests_;
    open_choices_ += n;
    Send(rank, {Order::Kind::kSubmit, last_id_, std::move(request)});
  }
  return ids;
}

void Front::Abort(RequestId id) {
  const std::lock_guard lock(mutex_);
  const auto open = requests_.find(id);
  if (open != requests_.end()) Send(open->second.rank, {Order::Kind::kAbort, id});
}

EngineStats Front::Stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats sum;
  for (const EngineStats& rank : stats_) Add(sum, rank);
  sum.cache_usage /= stats_.size();
  sum.running = std::min(sum.running, open_choices_);
  sum.waiting = open_choices_ - sum.running;
  return sum;
}

std::vector<int64_t> Front::ExpertTokens() const {
  const std::lock_guard lock(mutex_);
  std::vector<int64_t> sum(expert_tokens_[0].size());
  for (const std::vector<int64_t>& rank : expert_tokens_) {
    std::ranges::transform(sum, rank, sum.begin(), std::plus());
  }
  return sum;
}

void Front::Absorb(int from, RankReport report) {
  {
    const std::lock_guard lock(mutex_);
    stats_[from] = report.stats;
    if (!report.expert_tokens.empty()) expert_tokens_[from] = std::move(report.expert_tokens);
  }
  for (Update& update : report.updates) Deliver(std::move(update));
}

void Front::Deliver(Update update) {
  const RequestId id = update.request;
  std::unique_lock lock(mutex_);
  OpenRequest& request = requests_.at(id);
  const Progress now = update.finish ? Progress::kEnded : Progress::kBegun;
  const Progress before = std::exchange(request.choices.at(update.choice), now);
  if (before == Progress::kWaiting && --request.waiting == 0) --waiting_requests_;
  if (update.finish) {
    --request.open;
    --open_choices_;
    balancer_.EndChoice(request.rank);
  }
  lock.unlock();
  SendUpdate(request.sink, std::move(update));
  if (request.open > 0) return;
  lock.lock();
  const auto ended = requests_.extract(id);
  if (requests_.empty()) emptied_.notify_all();
  lock.unlock();  // Before the sink is destroyed.
}

// Not left to the ranks: theirs may be the step that hangs.
void Front::EndAll(const std::string& cause) {
  const Finish finish{.reason = FinishReason::kError, .error = FailureMessage(cause)};
  std::vector<Update> endings;
  std::unique_lock lock(mutex_);
  for (const auto& [id, request] : requests_) {
    for (int choice = 0; choice < std::ssize(request.choices); ++choice) {
      if (request.choices[choice] == Progress::kEnded) continue;
      endings.push_back({.request = id, .choice = choice, .finish = finish});
    }
  }
  lock.unlock();
  for (Update& ending : endings) Deliver(std::move(ending));
}

}  // namespace

std::unique_ptr<Engine> MakeFront(std::unique_ptr<Engine> own, std::shared_ptr<Group> group) {
  return std::make_unique<Front>(std::move(own), std::move(group));
}

}  // namespace waybill
