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

  std::span<const LogitEdit> edits() const { return edits_; }

 private:
  struct Entry {
    int index = 0;  // In edits_.
    float bias = 0;
    int times_drawn = 0;
    bool held_back = false;
  };

  Entry& EntryOf(TokenId token);
  void WriteBias(const Entry& entry);
  void HoldBackStopTokens(bool held_back);

  const CheckedRequest* request_;
  int drawn_ = 0;
  std::unordered_map<TokenId, Entry> entries_;
  std::vector<LogitEdit> edits_;
};

}  // namespace waybill
