// What a draw reports: its token's log-probability and rank, its probes and its most likely tokens.
#pragma once

#include <cstdint>

#include "cuda/sampling/distribution.cuh"
#include "cuda/sampling/row.cuh"
#include "cuda/sampling/select.cuh"
#include "device/sampling.h"

namespace waybill::cuda::sampling {

struct alignas(8) Tally {
  float mass;  // Of all tokens.
  int ahead;   // Tokens with a smaller gap than the given one.
};

__device__ inline Tally TallyRow(Row& row, const Distribution& distribution, float token_gap) {
  Tally tally = {0, 0};
  row.ForEach([&](TokenId, float value) {
    const float gap = distribution.Gap(value);
    tally.mass += distribution.Mass(gap);
    tally.ahead += gap < token_gap;
  });
  const auto add = [](Tally a, Tally b) { return Tally{a.mass + b.mass, a.ahead + b.ahead}; };
  return row.Reduce(tally, add);
}

// Every log-probability comes from here, so a token's has the same bits wherever it is reported.
struct Logprobs {
  const Distribution& distribution;
  float log_total_mass;

  __device__ float OfGap(float gap) const { return distribution.LogMass(gap) - log_total_mass; }
};

__device__ inline void WriteProbes(const Row& row, const Logprobs& logprobs, const TokenId* probes,
                                   int count, float* results) {
  for (int i = Row::thread(); i < count; i += kThreads) {
    const TokenId token = probes[i];
    if (row.Holds(token)) results[i] = logprobs.OfGap(logprobs.distribution.Gap(row[token]));
  }
}

// Keys are distinct, and the padding's come after those of all real tokens.
struct TopsQuery {
  static constexpr bool kCounts = true;
  const Distribution& distribution;
  int count;

  __device__ uint64_t KeyOf(TokenId token, float value) const {
    return uint64_t{__float_as_uint(distribution.Gap(value))} << 32 | static_cast<uint32_t>(token);
  }
  __device__ uint64_t WeightOf(float) const { return 1; }
  __device__ uint64_t Wanted(uint64_t) const { return count; }
};

// The first block gathers the selected keys in any order, and puts each where its rank says.
// Requires 1 <= count <= min(kMaxTops, vocabulary).
__device__ inline void WriteTops(Row& row, SelectMemory& memory, const Logprobs& logprobs,
                                 int count, TokenLogprob* tops) {
  __shared__ int gathered;
  if (Row::thread() == 0) gathered = 0;  // Select() has the barrier that publishes this.
  const TopsQuery query = {logprobs.distribution, count};
  const uint64_t last_key = Select(row, memory, query);
  row.ForEach([&](TokenId token, float value) {
    const uint64_t key = query.KeyOf(token, value);
    if (key > last_key) return;
    const int slot = atomicAdd(Row::InBlock(&gathered, 0), 1);
    *Row::InBlock(&memory.selected[slot], 0) = key;
  });
  Row::Sync();
  if (Row::block() != 0) return;
  for (int i = Row::thread(); i < count; i += kThreads) {
    const uint64_t key = memory.selected[i];
    int rank = 0;
    for (int j = 0; j < count; ++j) rank += memory.selected[j] < key;
    const float gap = __uint_as_float(static_cast<uint32_t>(key >> 32));
    tops[rank] = {.token = static_cast<TokenId>(key), .logprob = logprobs.OfGap(gap)};
  }
}

}  // namespace waybill::cuda::sampling
