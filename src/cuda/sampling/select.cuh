// Radix selection: finds where a sorted row would reach a given weight, without sorting it. Weights
// are integers, so the order in which atomics add them changes nothing.
#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cuda/sampling/row.cuh"
#include "device/step.h"

namespace waybill::cuda::sampling {

constexpr int kDigitBits = 8;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins <= kThreads && kBins <= Mailboxes::kSlots);

// Sums of 64 bits, kept in halves because shared memory adds only 32 in one instruction. Logits
// crowd into few bins, so each has copies for the lanes to spread over.
class Histogram {
 public:
  __device__ void Clear() {
    for (int i = Row::thread(); i < kBins * kCopies; i += kThreads) low_[i] = high_[i] = 0;
  }

  __device__ void Add(int bin, uint64_t weight) {
    const int i = bin * kCopies + Row::thread() % kCopies;
    const uint64_t sum = weight + atomicAdd(&low_[i], static_cast<uint32_t>(weight));
    if (const auto carry = static_cast<uint32_t>(sum >> 32)) atomicAdd(&high_[i], carry);
  }

  __device__ uint64_t Sum(int bin) const {
    uint64_t sum = 0;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      sum += uint64_t{high_[bin * kCopies + copy]} << 32 | low_[bin * kCopies + copy];
    }
    return sum;
  }

 private:
  static constexpr int kCopies = 8;
  alignas(16) uint32_t low_[kBins * kCopies];
  alignas(16) uint32_t high_[kBins * kCopies];
};

// Shared memory. Once Select() has returned in any thread, no block uses its histogram any more.
struct SelectMemory {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Choice {
    int digit;
    uint64_t weight;  // Of that bin.
    uint64_t wanted;  // From that bin.
  };

  Scan::TempStorage scan;
  Choice choice;
  union {
    Histogram histogram;
    uint64_t selected[kMaxTops];  // For the caller to gather keys in.
  };
};

// In thread b < kBins, the weight in the whole row of the keys that have digit b at `shift` and
// `prefix` above it. In other threads, 0.
template <class Query, class Key>
__device__ uint64_t WeighBins(Row& row, Histogram& histogram, const Query& query, Key prefix,
                              int shift) {
  histogram.Clear();
  __syncthreads();
  row.ForEach([&](TokenId token, float value) {
    const Key bin = (query.KeyOf(token, value) ^ prefix) >> shift;
    if (bin >= kBins) return;
    if (const uint64_t weight = query.WeightOf(value)) histogram.Add(static_cast<int>(bin), weight);
  });
  __syncthreads();
  const int bin = Row::thread();
  auto* mailbox = row.NextMailbox<uint64_t>();
  if (bin < kBins) mailbox[bin] = histogram.Sum(bin);
  Row::Sync();
  uint64_t weight = 0;
  if (bin < kBins) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) weight += *Row::InBlock(&mailbox[bin], block);
  }
  return weight;
}

// A bound such that the keys up to it are the fewest smallest that weigh query.Wanted(total
// weight), with their ties. Requires 1 <= Wanted(total) <= total. A query has:
//   KeyOf(token, value)  an unsigned integer
//   WeightOf(value)
//   kCounts              whether every token that matters has weight 1
template <class Query>
__device__ auto Select(Row& row, SelectMemory& memory, const Query& query) {
  using Key = decltype(query.KeyOf(0, 0));
  constexpr int kFirstShift = 8 * sizeof(Key) - kDigitBits;
  Key prefix = 0;
  uint64_t wanted = 0;
#pragma unroll 1
  for (int shift = kFirstShift; shift >= 0; shift -= kDigitBits) {
    const uint64_t weight = WeighBins(row, memory.histogram, query, prefix, shift);
    uint64_t before = 0;
    uint64_t total = 0;
    SelectMemory::Scan(memory.scan).ExclusiveSum(weight, before, total);
    if (shift == kFirstShift) wanted = query.Wanted(total);
    if (before < wanted && wanted <= before + weight) {
      memory.choice = {.digit = Row::thread(), .weight = weight, .wanted = wanted - before};
    }
    __syncthreads();
    const SelectMemory::Choice choice = memory.choice;
    prefix |= static_cast<Key>(choice.digit) << shift;
    wanted = choice.wanted;
    if (Query::kCounts && wanted == choice.weight) return prefix | ((Key{1} << shift) - 1);
  }
  return prefix;
}

}  // namespace waybill::cuda::sampling
