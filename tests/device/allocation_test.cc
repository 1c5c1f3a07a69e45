// A step must not allocate. Device memory comes only from arenas, whose making allocates here too.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "rig.h"
#include "scheme_fixture.h"

namespace {
std::atomic<int64_t> allocations;  // NOLINT(*-avoid-non-const-global-variables): of the process.
}  // namespace

// NOLINTBEGIN(*-no-malloc, *-owning-memory): these stand in for the standard ones. The plain delete
// frees what either new gave, so a sanitizer's own version of neither may stay.
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(*-no-malloc, *-owning-memory)

namespace waybill {
namespace {

class AllocationTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, AllocationTest, EachBackend(), BackendName());

TEST_P(AllocationTest, AStepAllocatesNothing) {
  const DecoderShape shape = WithHeads(SmallShape(200, ParseQuantization("w4afp8")), 4, 2, 64, 32);
  Rig rig(device(), WithExperts(shape, 4, 2, 48, 200));
  const AttentionBlock attention = rig.MakeAttention(false, false);
  const MoeBlock moe = rig.MakeMoe({}, 96);
  rig.Bind([&](Operations& operations) {
    operations.Attend(attention);
    RunMoe(operations, moe);
  });
  for (const int rows : {1, 30, 700}) {
    int64_t before = allocations;
    Step step = PrefillStep(RandomTokens(rows, shape.vocabulary, rows));
    step.draws.push_back({.row = rows - 1, .temperature = 1, .top_p = 0.9f});
    ASSERT_GT(allocations, before) << "nothing is counted";
    rig.executor().Run(step);  // The driver loads a kernel when it is first used.
    before = allocations;
    rig.executor().Run(step);
    EXPECT_EQ(allocations, before) << rows << " rows";
  }
}

}  // namespace
}  // namespace waybill
