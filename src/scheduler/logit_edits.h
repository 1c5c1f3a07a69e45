#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "device/sampling.h"
#include "scheduler/checked_request.h"

namespace waybill {

// One choice's penalties, logit_bias and min_tokens, as the edits of its next draw.
class LogitEdits {
 public:
  // `request` must outlive this.
  explicit LogitEdits(const CheckedRequest& request);

  // Takes note of a new token, in constant time but once, when min_tokens is reached.
  void Add(TokenId token);

  // Appends the edits as they would be if `drafts` were added.
  void AppendTo(std::vector<LogitEdit>& list, std::span<const TokenId> drafts = {}) const;

 private:
  struct Entry {
    int index = 0;  // In edits_.
    float bias = 0;
    int times_drawn = 0;
    bool in_prompt = false;
    bool stops = false;
  };

  bool penalizes() const;
  Entry& EntryOf(TokenId token);
  LogitEdit EditOf(TokenId token, const Entry& entry, int drawn) const;

  const CheckedRequest* request_;
  int drawn_ = 0;
  std::unordered_map<TokenId, Entry> entries_;
  std::vector<LogitEdit> edits_;
};

}  // namespace waybill
