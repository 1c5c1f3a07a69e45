#include "scheduler/ngram_index.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"

namespace waybill {
namespace {

// Of one chain. A longer match that lies further back is missed.
constexpr int kMostCandidates = 32;

// Tokens, and then the drafts that would follow them.
struct Text {
  std::span<const TokenId> tokens;
  std::span<const TokenId> drafts;

  int size() const { return static_cast<int>(tokens.size() + drafts.size()); }
  TokenId operator[](size_t i) const {
    return i < tokens.size() ? tokens[i] : drafts[i - tokens.size()];
  }

  uint64_t HashBefore(int end, int length) const {
    uint64_t hash = 0;
    for (int i = end - length; i < end; ++i) hash = DeriveKey(hash, (*this)[i]);
    return hash;
  }

  // How many of the tokens before `end` equal the last ones.
  int MatchBefore(int end, int most) const {
    int n = 0;
    while (n < std::min(end, most) && (*this)[end - 1 - n] == (*this)[size() - 1 - n]) ++n;
    return n;
  }
};

}  // namespace

void NgramIndex::Extend(std::span<const TokenId> tokens, std::vector<TokenId>& drafts, int count) {
  if (std::ssize(drafts) >= count || std::ssize(tokens) <= shortest_) return;
  CatchUp(tokens);
  const Text text{tokens, drafts};
  int best = 0;
  int best_length = shortest_ - 1;
  int candidate = latest_[text.HashBefore(text.size(), shortest_) & (latest_.size() - 1)];
  for (int i = 0; i < kMostCandidates && candidate > 0 && best_length < longest_; ++i) {
    if (const int length = text.MatchBefore(candidate, longest_); length > best_length) {
      best = candidate;
      best_length = length;
    }
    candidate = earlier_[candidate];
  }
  // A short period runs on into the drafts themselves.
  while (best > 0 && std::ssize(drafts) < count) drafts.push_back(Text{tokens, drafts}[best++]);
}

void NgramIndex::CatchUp(std::span<const TokenId> tokens) {
  if (latest_.size() < tokens.size()) {
    latest_.assign(std::bit_ceil(tokens.size()), 0);
    earlier_.assign(shortest_, 0);
  }
  const Text text{.tokens = tokens};
  for (int position = static_cast<int>(earlier_.size()); position < text.size(); ++position) {
    int32_t& latest = latest_[text.HashBefore(position, shortest_) & (latest_.size() - 1)];
    earlier_.push_back(latest);
    latest = position;
  }
}

}  // namespace waybill
