#pragma once

#include <cstdint>

namespace waybill {

using TokenId = int32_t;
using ExpertId = uint16_t;  // Logical: the expert's number in the checkpoint.
using PageId = int32_t;

constexpr TokenId kNoToken = -1;

// Positions in one page of the cache.
constexpr int kPageTokens = 64;

struct TokenLogprob {
  TokenId token = kNoToken;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

}  // namespace waybill
