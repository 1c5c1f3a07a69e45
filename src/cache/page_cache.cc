#include "cache/page_cache.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace waybill {
namespace {

std::string_view SaltOf(const PageKey& key) { return key.parent == kNoPage ? key.salt : ""; }

}  // namespace

PageCache::PageCache(int pages)
    : pages_(pages + 1), buckets_(std::bit_ceil(2 * static_cast<size_t>(pages)), kNoPage) {
  pages_.back().older = pages_.back().newer = ring_head();
  for (PageId page = pages - 1; page >= 0; --page) LinkAfter(ring_head(), page);
}

PageId PageCache::Allocate() {
  const PageId page = pages_.back().newer;
  Hold(page);
  Withdraw(page);
  return page;
}

void PageCache::Hold(PageId page) {
  if (pages_[page].holders++ == 0) Unlink(page);
}

void PageCache::Release(PageId page) {
  if (--pages_[page].holders > 0) return;
  // A page that nobody can find again is the first to be reused.
  LinkAfter(pages_[page].published ? pages_.back().older : ring_head(), page);
}

PageId PageCache::Find(const PageKey& key) const {
  for (PageId id = buckets_[BucketOf(key)]; id != kNoPage; id = pages_[id].next_in_bucket) {
    const Page& page = pages_[id];
    if (page.parent_serial == SerialOf(key.parent) && page.salt == SaltOf(key) &&
        page.images == key.images && std::ranges::equal(page.tokens, key.tokens)) {
      return id;
    }
  }
  return kNoPage;
}

void PageCache::Publish(PageId page, const PageKey& key, std::shared_ptr<const RouteBlock> routes) {
  Page& entry = pages_[page];
  entry.published = true;
  entry.serial = ++last_serial_;
  entry.parent_serial = SerialOf(key.parent);
  std::ranges::copy(key.tokens, entry.tokens.begin());
  entry.salt = SaltOf(key);
  entry.images = key.images;
  entry.routes = std::move(routes);
  entry.bucket = BucketOf(key);
  entry.next_in_bucket = std::exchange(buckets_[entry.bucket], page);
}

void PageCache::Withdraw(PageId page) {
  Page& entry = pages_[page];
  if (!entry.published) return;
  PageId* link = &buckets_[entry.bucket];
  while (*link != page) link = &pages_[*link].next_in_bucket;
  *link = entry.next_in_bucket;
  entry.published = false;
  entry.routes.reset();
}

void PageCache::WithdrawAll() {
  for (PageId page = 0; page < size(); ++page) Withdraw(page);
}

uint32_t PageCache::BucketOf(const PageKey& key) const {
  uint64_t past =
      key.parent == kNoPage ? XXH3_64bits(key.salt.data(), key.salt.size()) : SerialOf(key.parent);
  if (!key.images.empty()) past = XXH3_64bits_withSeed(key.images.data(), key.images.size(), past);
  return XXH3_64bits_withSeed(key.tokens.data(), key.tokens.size_bytes(), past) &
         (buckets_.size() - 1);
}

void PageCache::LinkAfter(PageId older, PageId page) {
  const PageId newer = std::exchange(pages_[older].newer, page);
  pages_[newer].older = page;
  pages_[page].older = older;
  pages_[page].newer = newer;
  ++available_;
}

void PageCache::Unlink(PageId page) {
  const Page& entry = pages_[page];
  pages_[entry.older].newer = entry.newer;
  pages_[entry.newer].older = entry.older;
  --available_;
}

}  // namespace waybill
