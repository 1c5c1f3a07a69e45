#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <vector>

#include "base/errors.h"
#include "base/hash.h"
#include "support/backends.h"

namespace waybill {
namespace {

// Over two megabytes, and no multiple of one.
constexpr int kFloats = 2051 * 256;

class MemoryTest : public BackendTest {
 protected:
  // Returns the checksum that the formula gives for the values.
  uint64_t Fill(const Arena& arena, uint64_t key) {
    std::vector<float> values(kFloats);
    for (int i = 0; i < kFloats; ++i) values[i] = RandomValues{key, 0, 1}.At(i);
    EXPECT_TRUE(device().Put(Vector{kFloats, reinterpret_cast<float*>(arena.data())}, 0, kFloats,
                             HostValues{DType::kF32, values.data()}));
    return ChecksumOf(values);
  }

  static uint64_t ChecksumOf(const std::vector<float>& values) {
    uint64_t sum = 0;
    for (size_t i = 0; i < values.size(); i += 2) {
      sum += DeriveKey(std::bit_cast<uint64_t>(std::array{values[i], values[i + 1]}), i / 2);
    }
    return sum;
  }

  std::unique_ptr<Arena> Allocate() {
    return device().Allocate(ArenaTag::kWeights, kFloats * sizeof(float));
  }
  uint64_t Checksum(const Arena& arena) { return device().Checksum({arena.data(), arena.size()}); }
};
INSTANTIATE_TEST_SUITE_P(, MemoryTest, EachBackend(), BackendName());

TEST_P(MemoryTest, ACopyHasTheChecksumOfItsSource) {
  const auto from = Allocate(), to = Allocate();
  const uint64_t expected = Fill(*from, 1);
  ASSERT_NE(Fill(*to, 2), expected);
  device().Copy({from->data(), from->size()}, to->data());
  EXPECT_EQ(Checksum(*from), expected);
  EXPECT_EQ(Checksum(*to), expected);
}

TEST_P(MemoryTest, ReleasedMemoryReturnsToItsAddressWithWhatWasKeptOrZeros) {
  const auto arena = Allocate();
  const std::byte* const address = arena->data();
  for (const bool keep : {true, false, true}) {
    const uint64_t written = Fill(*arena, keep);
    for (int twice = 0; twice < 2; ++twice) arena->Release(keep);
    for (int twice = 0; twice < 2; ++twice) arena->Restore();
    EXPECT_EQ(arena->data(), address);
    EXPECT_EQ(Checksum(*arena), keep ? written : ChecksumOf(std::vector<float>(kFloats)));
  }
}

TEST_P(MemoryTest, AHandleOfTheWrongSizeIsRefused) {
  EXPECT_THROW(device().OpenShared(std::vector<std::byte>(63)), RequestError);
}

}  // namespace
}  // namespace waybill
