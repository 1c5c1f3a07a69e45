#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/ids.h"

namespace waybill {

// Guesses that a sequence will go on as it did when its last tokens occurred before. Positions are
// chained by the hash of the shortest n-gram that ends there, so a token costs constant time, on
// average, to add and to look up, and a few words of memory.
class NgramIndex {
 public:
  // Requires 1 <= shortest <= longest.
  NgramIndex(int shortest, int longest) : shortest_(shortest), longest_(longest) {}

  // Finds the longest and then latest match in `tokens` for the end of `tokens` and `drafts`, and
  // fills `drafts` up to `count` with what followed it. `tokens` may only grow between calls.
  void Extend(std::span<const TokenId> tokens, std::vector<TokenId>& drafts, int count);

 private:
  void CatchUp(std::span<const TokenId> tokens);

  int shortest_;
  int longest_;
  // A match is named by the position that follows it; 0 ends a chain.
  std::vector<int32_t> latest_;   // By hash.
  std::vector<int32_t> earlier_;  // By position: the next in its chain.
};

}  // namespace waybill
