#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>

#include "harness.h"

namespace waybill {
namespace {

bool SameRows(const Trace& a, const Trace& b, size_t rows) {
  return Trace(a).TakePrefix(rows) == Trace(b).TakePrefix(rows);
}

// Whatever the moment, each choice's record is the old weights' up to it. A choice that had no
// token yet, and any later request for the same tokens, see nothing but the new weights.
RC_GTEST_PROP(NewWeightsTest, OldRecordsStandAndNothingOldIsShared, ()) {
  const HarnessOptions options{.rows = Between(8, 200),
                               .sequences = Between(1, 6),
                               .pages = Between(6, 20),
                               .prefix_caching = !OneIn(4)};
  Harness harness(options), fresh;
  fresh.model().Perturb();
  std::vector<Request> requests(Between(1, 4));
  for (Request& request : requests) {
    request = FakeRequest(Between(1, 150), Between(1, 80), Between(0, 1));
    request.n = Between(1, 3);
    request.stream = OneIn(2);
    if (OneIn(4)) request.logprobs.prompt_start = 0;
    harness.Submit(request);
  }
  for (int steps = Between(0, 60); steps > 0 && !harness.idle(); --steps) harness.RunStep();
  harness.ChangeWeights(/*retract=*/OneIn(2));
  std::map<std::pair<RequestId, int>, size_t> old_tokens;
  for (RequestId id = 1; id <= requests.size(); ++id) {
    for (int choice = 0; choice < requests[id - 1].n; ++choice) {
      old_tokens[{id, choice}] = harness.Result(id, choice).tokens.size();
    }
  }
  harness.RunToEnd();

  for (const auto& [key, count] : old_tokens) {
    const auto [id, choice] = key;
    Request request = requests[id - 1];
    const Update& result = harness.Result(id, choice);
    RC_ASSERT(result.weight_version == (count < result.tokens.size() ? "new" : "0"));
    if (count == 0) {
      const Update& expected = fresh.Result(fresh.Run(request).request, choice);
      RC_ASSERT(result.tokens == expected.tokens && result.trace == expected.trace);
      RC_ASSERT(result.prompt_scores == expected.prompt_scores);
    } else {
      const Update old = Expected(request, choice, count);
      RC_ASSERT(std::equal(old.tokens.begin(), old.tokens.end(), result.tokens.begin()));
      RC_ASSERT(SameRows(*old.trace, *result.trace, old.trace->rows()));
    }
    for (const ScoredToken& scored : result.tokens) request.prompt.push_back(scored.token);
    request.stop.max_tokens = request.n = 1;
    request.logprobs = {};
    const Update &again = harness.Run(request), &expected = fresh.Run(request);
    RC_ASSERT(again.tokens == expected.tokens && again.trace == expected.trace);
  }
}

}  // namespace
}  // namespace waybill
