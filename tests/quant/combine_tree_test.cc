#include "quant/combine_tree.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "base/dtype.h"

namespace waybill {
namespace {

float ByPlan(const std::vector<ExpertId>& ids, std::vector<float> rows, int experts) {
  const CombinePlan plan = PlanCombine(ids.data(), static_cast<int>(ids.size()), experts);
  for (size_t i = 0; i + 1 < ids.size(); ++i) {
    rows[plan.into[i]] = RoundToBf16(rows[plan.into[i]] + rows[plan.from[i]]);
  }
  return rows[plan.result];
}

float ByDefinition(const std::vector<float>& by_expert, int begin, int end) {
  if (end - begin == 1) return by_expert[begin];
  const int middle = (begin + end) / 2;
  return RoundToBf16(ByDefinition(by_expert, begin, middle) + ByDefinition(by_expert, middle, end));
}

TEST(CombineTreeTest, MatchesTheTestVector) {
  EXPECT_EQ(ByPlan({0, 1, 2, 3, 5}, {1, 256, 1, 1, -256}, 6), 1);
}

TEST(CombineTreeTest, ThePlanEqualsTheRecursiveDefinition) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 2000; ++trial) {
    const int experts = 1 + static_cast<int>(random() % (trial % 2 == 0 ? 20 : kMaxExperts));
    std::vector<ExpertId> ids(experts);
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::shuffle(ids, random);
    ids.resize(1 + random() % std::min(experts, kMaxTopK));
    std::vector<float> rows;
    rows.reserve(ids.size());
    std::vector<float> by_expert(experts, -0.0f);
    for (const ExpertId id : ids) rows.push_back(by_expert[id] = RoundToBf16(normal(random)));
    ASSERT_EQ(ByPlan(ids, rows, experts), ByDefinition(by_expert, 0, experts)) << trial;
  }
}

}  // namespace
}  // namespace waybill
