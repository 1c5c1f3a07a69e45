#include "scheduler/pager.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace waybill {
namespace {

// A start leaves one page free for this many resident sequences, which lets them all grow for 16
// steps. Otherwise a pre-empted sequence would return just in time to be pre-empted again.
constexpr int kSequencesPerSparePage = 4;

// Of the sequence's page `index`, given the pages before it.
PageKey KeyOf(const Sequence& sequence, std::span<const PageId> pages, size_t index) {
  return {.parent = index == 0 ? kNoPage : pages[index - 1],
          .tokens = sequence.tokens().subspan(index * kPageTokens).first<kPageTokens>(),
          .salt = sequence.request().cache_salt,
          .images = sequence.request().placed_images.KeysOfPage(static_cast<int>(index))};
}

int PagesFor(int positions) { return CeilDiv(positions, kPageTokens); }

}  // namespace

void Pager::Claim(const Sequence& sequence) {
  const Residence& residence = sequence.residence();
  if (sequence.outdated()) return;
  if (!prefix_caching_ || residence.sealed_pages == sequence.size() / kPageTokens) return;
  claims_.push_back(KeyOf(sequence, residence.pages, residence.sealed_pages));
}

bool Pager::IsClaimed(const PageKey& key) const {
  return std::ranges::any_of(claims_, [&](const PageKey& claim) {
    return claim.parent == key.parent && std::ranges::equal(claim.tokens, key.tokens) &&
           claim.salt == key.salt && claim.images == key.images;
  });
}

Pager::Start Pager::TryToStart(Sequence& sequence, std::vector<PageCopy>& copies) {
  const ScheduledJob& job = sequence.job();
  found_.clear();
  if (job.stem) {
    const auto first = job.stem->pages.begin();
    found_.assign(first, first + job.stem->positions / kPageTokens);
  } else if (job.resident_choices > 0) {
    return Start::kWaitsForAnother;
  }
  while (const std::optional<PageKey> key = NextKeyToFind(sequence)) {
    const PageId page = cache_.Find(*key);
    if (page == kNoPage && IsClaimed(*key)) return Start::kWaitsForAnother;
    if (page == kNoPage) break;
    found_.push_back(page);
  }
  if (!HasRoomFor(sequence)) return Start::kNoRoom;
  Settle(sequence, copies);
  return Start::kStarted;
}

// A position whose logits are wanted has to be run, so no hit may cover it.
std::optional<PageKey> Pager::NextKeyToFind(const Sequence& sequence) const {
  if (!prefix_caching_ || std::ssize(found_) >= sequence.FirstWantedPosition() / kPageTokens) {
    return std::nullopt;
  }
  return KeyOf(sequence, found_, found_.size());
}

bool Pager::HasRoomFor(const Sequence& sequence) const {
  const auto already_held =
      std::ranges::count_if(found_, [&](PageId page) { return cache_.holders(page) > 0; });
  const int spare = resident_sequences_ / kSequencesPerSparePage;
  return PagesFor(sequence.slots()) - already_held + spare <= cache_.available();
}

void Pager::Settle(Sequence& sequence, std::vector<PageCopy>& copies) {
  ScheduledJob& job = sequence.job();
  Residence& residence = sequence.residence();
  const int shared = static_cast<int>(found_.size());
  residence = {.pages = found_, .computed = shared * kPageTokens, .sealed_pages = shared};
  for (PageId page : found_) cache_.Hold(page);
  for (int i = shared; i < PagesFor(sequence.slots()); ++i) {
    residence.pages.push_back(cache_.Allocate());
  }

  int first_hit = 0;
  if (const std::optional<Stem>& stem = job.stem) {
    first_hit = stem->positions / kPageTokens;
    sequence.routes().RecordPrefix(stem->routes, stem->positions);
    if (stem->positions > residence.computed) {
      copies.push_back({.from = stem->pages.back(), .to = residence.pages[shared]});
      residence.computed = stem->positions;
    }
  }
  for (int i = first_hit; i < shared; ++i) {
    sequence.routes().RecordPage(i, cache_.routes(found_[i]));
  }
  // The draft layer's first slot in a new page comes from the position before. Running that again
  // writes the bits that the shared page has already, and its route is on record.
  if (residence.computed > 0 && residence.computed % kPageTokens == 0) {
    residence.computed -= sequence.lookahead();
  }
  if (!sequence.outdated()) ++job.resident_choices;
  ++resident_sequences_;
}

bool Pager::TryToGrow(Sequence& sequence) {
  Reserve(sequence, sequence.slots());
  return std::ssize(sequence.residence().pages) >= PagesFor(sequence.slots());
}

void Pager::Reserve(Sequence& sequence, int slots) {
  std::vector<PageId>& pages = sequence.residence().pages;
  while (std::ssize(pages) < PagesFor(slots) && cache_.available() > 0) {
    pages.push_back(cache_.Allocate());
  }
}

void Pager::Share(Sequence& sequence) {
  if (sequence.outdated()) return;
  if (prefix_caching_) Seal(sequence);
  ScheduledJob& job = sequence.job();
  const Residence& residence = sequence.residence();
  const int positions = static_cast<int>(job.request.prompt.size()) - 1;
  if (job.resident_choices == job.open_choices) {
    DropStem(job);
  } else if (!job.stem && residence.computed > positions) {
    const auto first = residence.pages.begin();
    job.stem = Stem{positions, {first, first + PagesFor(positions)}, sequence.routes()};
    for (PageId page : job.stem->pages) cache_.Hold(page);
  }
}

void Pager::Seal(Sequence& sequence) {
  Residence& residence = sequence.residence();
  for (int& index = residence.sealed_pages; index < residence.computed / kPageTokens; ++index) {
    const PageKey key = KeyOf(sequence, residence.pages, index);
    PageId& page = residence.pages[index];
    if (const PageId twin = cache_.Find(key); twin != kNoPage) {  // It holds the same bits.
      cache_.Hold(twin);
      cache_.Release(page);
      page = twin;
    } else {
      cache_.Publish(page, key, sequence.routes().Block(index));
    }
  }
}

void Pager::Withdraw(const Sequence& sequence) {
  for (PageId page : sequence.residence().pages) cache_.Withdraw(page);
}

void Pager::Outdate(Sequence& sequence) {
  if (sequence.resident() && !sequence.outdated()) --sequence.job().resident_choices;
  sequence.MarkOutdated();
}

void Pager::Evict(Sequence& sequence) {
  if (!sequence.resident()) return;
  ReleaseAll(sequence.residence().pages);
  sequence.residence() = {};
  if (!sequence.outdated()) --sequence.job().resident_choices;
  --resident_sequences_;
}

bool Pager::DropStem(ScheduledJob& job) {
  if (!job.stem) return false;
  ReleaseAll(job.stem->pages);
  job.stem.reset();
  return true;
}

void Pager::ReleaseAll(const std::vector<PageId>& pages) {
  for (size_t i = pages.size(); i-- > 0;) cache_.Release(pages[i]);
}

}  // namespace waybill
