#include "cache/page_cache.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <array>
#include <vector>

namespace waybill {
namespace {

using PageTokens = std::array<TokenId, kPageTokens>;

// Pages that differ in their last token alone.
PageTokens EndingIn(TokenId last) {
  PageTokens tokens = {};
  tokens.back() = last;
  return tokens;
}

PageId PublishNew(PageCache& cache, const PageKey& key) {
  const PageId page = cache.Allocate();
  cache.Publish(page, key, std::make_shared<RouteBlock>());
  return page;
}

TEST(PageCacheTest, FindsOnlyTheSameTokensPastAndSalt) {
  PageCache cache(2);
  const PageId first = PublishNew(cache, {kNoPage, EndingIn(1), "a"});
  const PageId second = PublishNew(cache, {first, EndingIn(2), "a"});
  EXPECT_EQ(cache.Find({kNoPage, EndingIn(1), "a"}), first);
  EXPECT_EQ(cache.Find({first, EndingIn(2), "a"}), second);
  for (TokenId other = 2; other < 50; ++other) {  // Enough to share its bucket.
    EXPECT_EQ(cache.Find({kNoPage, EndingIn(other), "a"}), kNoPage);
    EXPECT_EQ(cache.Find({kNoPage, EndingIn(1), std::to_string(other)}), kNoPage);
  }
}

TEST(PageCacheTest, ReusesUnpublishedPagesThenTheLongestUnused) {
  PageCache cache(3);
  const PageId a = PublishNew(cache, {kNoPage, EndingIn(1)});
  const PageId b = PublishNew(cache, {kNoPage, EndingIn(2)});
  const PageId plain = cache.Allocate();
  for (PageId page : {a, b, plain}) cache.Release(page);
  cache.Hold(a);
  cache.Release(a);
  EXPECT_EQ(cache.Allocate(), plain);
  EXPECT_EQ(cache.Allocate(), b);
  EXPECT_EQ(cache.Find({kNoPage, EndingIn(2)}), kNoPage);
  EXPECT_EQ(cache.routes(b), nullptr);
  EXPECT_EQ(cache.Find({kNoPage, EndingIn(1)}), a);
  EXPECT_NE(cache.routes(a), nullptr);
}

TEST(PageCacheTest, AReusedPageDoesNotInheritChildren) {
  PageCache cache(2);
  const PageId parent = PublishNew(cache, {kNoPage, EndingIn(1)});
  PublishNew(cache, {parent, EndingIn(2)});
  cache.Withdraw(parent);
  cache.Release(parent);
  ASSERT_EQ(PublishNew(cache, {kNoPage, EndingIn(3)}), parent);
  EXPECT_EQ(cache.Find({parent, EndingIn(2)}), kNoPage);
}

RC_GTEST_PROP(PageCacheTest, AFoundPageHoldsItsWholePrefix, ()) {
  constexpr int kPages = 7;
  using Prefix = std::vector<TokenId>;  // The last token of each page.
  PageCache cache(kPages);
  std::vector<Prefix> contents(kPages);
  for (int round = 0; round < 40; ++round) {
    const int length = *rc::gen::resize(100, rc::gen::inRange(1, kPages));
    Prefix prefix;
    std::vector<PageId> held;
    while (std::ssize(held) < length) {
      prefix.push_back(*rc::gen::element(0, 1));
      const PageTokens tokens = EndingIn(prefix.back());
      const PageKey key{held.empty() ? kNoPage : held.back(), tokens};
      PageId page = cache.Find(key);
      if (page == kNoPage) {
        page = PublishNew(cache, key);
        contents[page] = prefix;
      } else {
        cache.Hold(page);
      }
      held.push_back(page);
      RC_ASSERT(contents[page] == prefix);
    }
    RC_ASSERT(cache.available() == kPages - length);
    for (; !held.empty(); held.pop_back()) cache.Release(held.back());
  }
}

}  // namespace
}  // namespace waybill
