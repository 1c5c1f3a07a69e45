#pragma once

#include <optional>
#include <vector>

#include "cache/page_cache.h"
#include "device/step.h"
#include "scheduler/sequence.h"

namespace waybill {

// Gives sequences their pages, from a stem, the prefix tree or the pool, and takes them back.
class Pager {
 public:
  enum class Start : uint8_t { kStarted, kWaitsForAnother, kNoRoom };

  Pager(int pages, bool prefix_caching) : cache_(pages), prefix_caching_(prefix_caching) {}

  const PageCache& cache() const { return cache_; }
  int resident_sequences() const { return resident_sequences_; }

  // Forgets the last step's claims.
  void BeginStep() { claims_.clear(); }
  // Notes that this step advances the sequence, so that no other starts on the same page of tokens.
  void Claim(const Sequence& sequence);

  // Makes a sequence resident, with pages for all its tokens, or leaves it holding nothing. May add
  // a copy that the step must make.
  Start TryToStart(Sequence& sequence, std::vector<PageCopy>& copies);
  // Finds a resident sequence a page for its newest token, if it lacks one.
  bool TryToGrow(Sequence& sequence);
  // Extends a resident sequence's pages to so many slots, as far as the pool has pages to spare.
  void Reserve(Sequence& sequence, int slots);
  // After a step: offers the sequence's newly full pages to all, and its prompt to its siblings.
  void Share(Sequence& sequence);
  // Keeps anyone from finding the sequence's pages again.
  void Withdraw(const Sequence& sequence);
  void WithdrawAll() { cache_.WithdrawAll(); }
  // From now on the sequence shares none of its pages.
  void Outdate(Sequence& sequence);
  void Evict(Sequence& sequence);
  // False if there was none.
  bool DropStem(ScheduledJob& job);

 private:
  std::optional<PageKey> NextKeyToFind(const Sequence& sequence) const;
  bool IsClaimed(const PageKey& key) const;
  bool HasRoomFor(const Sequence& sequence) const;
  void Settle(Sequence& sequence, std::vector<PageCopy>& copies);
  void Seal(Sequence& sequence);
  void ReleaseAll(const std::vector<PageId>& pages);

  PageCache cache_;
  bool prefix_caching_;
  int resident_sequences_ = 0;
  std::vector<PageKey> claims_;
  std::vector<PageId> found_;  // The full pages that the starting sequence can share.
};

}  // namespace waybill
