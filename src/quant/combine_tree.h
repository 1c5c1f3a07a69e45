// The order in which a token's experts are summed. It is a tree over logical ids that halves
// [0, experts) again and again, with every sum rounded to bf16, so it does not depend on where an
// expert ran.
#pragma once

#include <array>
#include <cstdint>

#include "base/ids.h"

namespace waybill {

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = 16;

// For i in order: row[into[i]] = bf16(row[into[i]] + row[from[i]]). Rows are numbered by choice.
// After top_k - 1 additions the sum is in row[result].
struct CombinePlan {
  std::array<uint8_t, kMaxTopK - 1> into, from;
  uint8_t result;
};

// The depth of the node at which two different experts part.
constexpr int PartingDepth(int lower, int higher, int experts) {
  int depth = 0;
  for (int begin = 0, end = experts;; ++depth) {
    const int middle = (begin + end) / 2;
    if (higher < middle) {
      end = middle;
    } else if (lower >= middle) {
      begin = middle;
    } else {
      return depth;
    }
  }
}

// Requires `top_k` distinct ids below `experts`.
constexpr CombinePlan PlanCombine(const ExpertId* ids, int top_k, int experts) {
  std::array<uint8_t, kMaxTopK> by_id = {};
  for (int choice = 0; choice < top_k; ++choice) {
    int place = 0;
    for (int other = 0; other < top_k; ++other) place += ids[other] < ids[choice] ? 1 : 0;
    by_id[place] = choice;
  }
  // A sum waits on the stack until the next leaf parts from it higher up than its left neighbour.
  CombinePlan plan = {};
  std::array<uint8_t, kMaxTopK> waiting = {};
  std::array<int, kMaxTopK> depths = {};
  int size = 0;
  int additions = 0;
  for (int leaf = 0; leaf < top_k; ++leaf) {
    uint8_t sum = by_id[leaf];
    const int depth = leaf + 1 < top_k ? PartingDepth(ids[sum], ids[by_id[leaf + 1]], experts) : -1;
    for (; size > 0 && depths[size - 1] > depth; ++additions) {
      plan.from[additions] = sum;
      sum = plan.into[additions] = waiting[--size];
    }
    waiting[size] = sum;
    depths[size++] = depth;
  }
  plan.result = waiting[0];
  return plan;
}

}  // namespace waybill
