#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "cache/route_block.h"

namespace waybill {

constexpr PageId kNoPage = -1;

// A place in the prefix tree: a full page of tokens after a given past.
struct PageKey {
  PageId parent = kNoPage;  // None at position 0. Else published, or held since it was.
  std::span<const TokenId, kPageTokens> tokens;
  std::string_view salt;    // Counts at position 0 only: the parent stands for it afterwards.
  std::string_view images;  // Identifies those that begin here, since their tokens are all alike.
};

// Who holds each page of K and V, and which full pages can be found again by their tokens. A
// published page that nobody holds stays findable until Allocate() needs it; the one released
// longest ago goes first. Every operation takes constant time. Not thread-safe.
//
// Release a sequence's pages from last to first: a page cannot be found once its parent is gone.
class PageCache {
 public:
  explicit PageCache(int pages);

  int size() const { return static_cast<int>(pages_.size()) - 1; }
  int available() const { return available_; }  // Pages that nobody holds.
  int holders(PageId page) const { return pages_[page].holders; }

  // An unpublished page with one holder. Requires available() > 0.
  PageId Allocate();
  // Requires a page that is held or published.
  void Hold(PageId page);
  void Release(PageId page);

  // The published page with exactly this key, or kNoPage. Does not hold it.
  PageId Find(const PageKey& key) const;
  // Requires a held, unpublished page that nobody will write again, and a key that is not taken.
  void Publish(PageId page, const PageKey& key, std::shared_ptr<const RouteBlock> routes);
  // Makes a page unfindable, and with it all that follow it. Requires that it is held.
  void Withdraw(PageId page);
  // Of every page, held or not. Takes linear time.
  void WithdrawAll();
  // Those given to Publish().
  const std::shared_ptr<const RouteBlock>& routes(PageId page) const { return pages_[page].routes; }

 private:
  struct Page {
    int holders = 0;
    PageId older = kNoPage, newer = kNoPage;  // In the ring of available pages.
    bool published = false;
    PageId next_in_bucket = kNoPage;
    uint32_t bucket = 0;
    uint64_t serial = 0;  // Of its last publication. Unlike ids, serials are never reused.
    uint64_t parent_serial = 0;
    std::array<TokenId, kPageTokens> tokens = {};
    std::string salt;
    std::string images;
    std::shared_ptr<const RouteBlock> routes;
  };

  PageId ring_head() const { return size(); }
  uint64_t SerialOf(PageId page) const { return page == kNoPage ? 0 : pages_[page].serial; }
  uint32_t BucketOf(const PageKey& key) const;
  void LinkAfter(PageId older, PageId page);
  void Unlink(PageId page);

  std::vector<Page> pages_;  // The last is the ring's head, and no real page.
  std::vector<PageId> buckets_;
  int available_ = 0;
  uint64_t last_serial_ = 0;
};

}  // namespace waybill
