#include "scheduler/draft_controller.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>

namespace waybill {
namespace {

// A probe. Its first step with drafts only makes them.
constexpr int kPlainSteps = 2;
constexpr int kTrialSteps = 4;
constexpr double kProbeShare = 0.01;
constexpr int kLeastWait = 32;

constexpr int kPlainTimeLasts = 16;  // Steps.
constexpr int kCostSamples = 8;
constexpr double kFading = 1 - 1.0 / 64;
constexpr double kLeastSpeedup = 1.02;  // Less may be noise.

// Two for each doubling.
int BucketOf(int batch) { return std::bit_width(static_cast<uint64_t>(batch) * batch); }

}  // namespace

void DraftNews::Add(const DraftNews& other) {
  seconds = std::max(seconds, other.seconds);
  only_decodes &= other.only_decodes;
  std::ranges::transform(runs, other.runs, runs.begin(), std::plus());
  next_batch += other.next_batch;
}

int DraftController::Follow(const DraftNews& news) {
  for (int drafts = 0; drafts <= kMaxDrafts; ++drafts) {
    for (int i = 0; i < news.runs[drafts]; ++i) NoteAccepted(drafts);
  }
  if (bucket_ != nullptr && news.only_decodes) NoteTime(news.seconds);
  return Choose(news.next_batch);
}

int DraftController::Choose(int batch) {
  Bucket* bucket = &buckets_[BucketOf(std::max(batch, 1))];
  plain_steps_left_ = bucket == bucket_ ? std::max(plain_steps_left_ - 1, 0) : 0;
  bucket_ = bucket;
  for (Evidence& draft : evidence_) draft = {draft.tried * kFading, draft.accepted * kFading};
  const int count = NextCount();
  has_drafts_ = count <= count_;
  timed_ = false;
  return count_ = count;
}

int DraftController::NextCount() {
  if (bucket_->probe_step == kPlainSteps + kTrialSteps) EndProbe();
  if (bucket_->wait > 0) {
    --bucket_->wait;
    return BestCount();
  }
  // Among prompts a probe would learn nothing.
  if (bucket_->probe_step == 0 && !timed_) return BestCount();
  return bucket_->probe_step++ < kPlainSteps ? 0 : bucket_->probed_count;
}

void DraftController::EndProbe() {
  const int probed = bucket_->probed_count;
  const int next = probed % most_ + 1;
  const int best = BestCount();
  const double time = kPlainSteps + kTrialSteps * CostOf(probed);
  const double tokens = kPlainSteps + 1 + (kTrialSteps - 1) * TokensOf(probed);
  const double lost_steps = time / CostOf(best) - tokens / TokensOf(best);
  const bool climbing = best == probed && bucket_->costs[next].samples == 0;
  bucket_->wait = climbing ? 0 : std::max(kLeastWait, static_cast<int>(lost_steps / kProbeShare));
  bucket_->probe_step = 0;
  bucket_->probed_count = next;
}

void DraftController::NoteAccepted(int drafts) {
  if (!has_drafts_) return;
  for (int i = 0; i < std::min(drafts + 1, count_); ++i) {
    evidence_[i].tried += 1;
    evidence_[i].accepted += i < drafts ? 1 : 0;
  }
}

void DraftController::NoteTime(double seconds) {
  timed_ = true;
  if (count_ == 0) {
    const bool follows_one = plain_steps_left_ == kPlainTimeLasts - 1;
    plain_seconds_ = follows_one ? std::min(seconds, last_plain_seconds_) : seconds;
    last_plain_seconds_ = seconds;
    plain_steps_left_ = kPlainTimeLasts;
  } else if (has_drafts_ && plain_steps_left_ > 0 && plain_seconds_ > 0) {
    // The upper bound is far from paying, and keeps a stall from being remembered for long.
    const double ratio = std::clamp(seconds / plain_seconds_, 1.0, 2.0 * (count_ + 1));
    Cost& cost = bucket_->costs[count_];
    cost.samples = std::min(cost.samples + 1, kCostSamples);
    cost.ratio += (ratio - cost.ratio) / cost.samples;
  }
}

int DraftController::BestCount() const {
  int best = 0;
  double best_speedup = kLeastSpeedup;
  for (int count = 1; count <= most_; ++count) {
    if (const double speedup = TokensOf(count) / CostOf(count); speedup > best_speedup) {
      best = count;
      best_speedup = speedup;
    }
  }
  return best;
}

// Until it is measured, a draft is taken to cost a whole step, and so never pays.
double DraftController::CostOf(int count) const {
  const Cost& cost = bucket_->costs[count];
  return cost.samples > 0 ? cost.ratio : 1 + count;
}

// Each draft's rate starts from one imagined try: a failure for the first, and the rate of the one
// before for the others.
double DraftController::TokensOf(int count) const {
  double tokens = 1;
  double rate = 0;
  double chance = 1;
  for (int i = 0; i < count; ++i) {
    rate = (evidence_[i].accepted + rate) / (evidence_[i].tried + 1);
    chance *= rate;
    tokens += chance;
  }
  return tokens;
}

}  // namespace waybill
