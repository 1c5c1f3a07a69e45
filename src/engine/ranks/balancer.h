#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/ids.h"

namespace waybill {

// Chooses a rank for each request: the one with the fewest open choices, less a bonus for the share
// of the prompt that it probably has in its cache. A wrong guess costs time and never changes a
// bit. Not thread-safe.
class Balancer {
 public:
  // Each rank has `pages` to cache prefixes in, or 0, and runs `batch` choices at once.
  Balancer(int ranks, int pages, int batch);

  // A key for each full page, which stands for the salt and all tokens to the page's end.
  static std::vector<uint64_t> PrefixKeys(std::span<const TokenId> prompt, std::string_view salt);

  int Assign(std::span<const uint64_t> prefix_keys, int choices);
  void EndChoice(int rank) { --ranks_[rank].choices; }

 private:
  struct Rank {
    int64_t choices = 0;
    uint64_t last_turn = 0;
    // As many keys as it has pages, each at its own remainder. New ones overwrite old ones at about
    // the rate at which the rank evicts them.
    std::vector<uint64_t> keys;
  };

  static double CachedShare(const Rank& rank, std::span<const uint64_t> prefix_keys);

  std::vector<Rank> ranks_;
  double bonus_;  // In choices, for a whole prompt.
  uint64_t turns_ = 0;
};

}  // namespace waybill
