// A row of logits, read once into the shared memory of a cluster of blocks.
//
// Every function of this folder that takes a Row must be called by all threads of the cluster with
// equal arguments, and gives them all the same result.
#pragma once

#include <cooperative_groups.h>
#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <limits>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "cuda/warp.cuh"

namespace waybill::cuda::sampling {

namespace cg = cooperative_groups;

constexpr int kBlocks = 8;
constexpr int kWarps = 12;
constexpr int kThreads = kWarps * kWarp;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The tokens that one block holds. Four for each lane of whole warps, so no warp diverges over
// them.
constexpr int TokensPerBlock(int vocabulary) {
  return RoundUp(CeilDiv(vocabulary, kBlocks), 4 * kWarp);
}

// Shared memory that a block writes before a barrier of the cluster and the others read after it.
// There are two, used in turn, so that the next barrier guards each against being written too soon.
struct Mailboxes {
  static constexpr int kSlots = 256;
  uint64_t slots[2][kSlots];
};

// No block may exit while another can still read from it: end the kernel with Sync().
class Row {
 public:
  // `values` is shared memory for TokensPerBlock() floats, aligned to 16 bytes.
  __device__ Row(int vocabulary, float* values, Mailboxes& mailboxes)
      : vocabulary_(vocabulary),
        size_(TokensPerBlock(vocabulary)),
        first_(block() * size_),
        values_(values),
        mailboxes_(mailboxes) {}

  __device__ static int block() { return static_cast<int>(cg::cluster_group::block_rank()); }
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static void Sync() { cg::cluster_group::sync(); }

  // The same shared variable in another block.
  template <class T>
  __device__ static T* InBlock(T* local, int block) {
    return cg::cluster_group::map_shared_rank(local, block);
  }

  // This block holds size() tokens from first(). Those beyond the vocabulary are -inf.
  __device__ int vocabulary() const { return vocabulary_; }
  __device__ TokenId first() const { return first_; }
  __device__ int size() const { return size_; }
  __device__ bool Holds(TokenId token) const { return token >= first_ && token < first_ + size_; }
  __device__ float& operator[](TokenId token) const { return values_[token - first_]; }

  // Any token's value. Requires a Sync() since it was written.
  __device__ float Fetch(TokenId token) const {
    return *InBlock(&values_[token % size_], token / size_);
  }

  // Reads up to three floats past the vocabulary.
  __device__ void Load(const float* logits) const {
    const int real = max(0, min(size_, vocabulary_ - first_));
    for (int i = 4 * thread(); i < real; i += 4 * kThreads) {
      __pipeline_memcpy_async(&values_[i], &logits[first_ + i], sizeof(float4));
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    for (int i = real + thread(); i < size_; i += kThreads) values_[i] = -kInfinity;
    __syncthreads();
  }

  // Calls visit(token, value) for this thread's share, with all lanes of its warp active.
  template <class Visit>
  __device__ void ForEach(Visit visit) const {
#pragma unroll 1
    for (int i = 4 * thread(); i < size_; i += 4 * kThreads) {
      const float4 four = *reinterpret_cast<const float4*>(&values_[i]);
      visit(first_ + i, four.x);
      visit(first_ + i + 1, four.y);
      visit(first_ + i + 2, four.z);
      visit(first_ + i + 3, four.w);
    }
  }

  // Fill it, call Sync(), then read those of any blocks before the next Sync().
  template <class T>
  __device__ T* NextMailbox() {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    turn_ ^= 1;
    return reinterpret_cast<T*>(mailboxes_.slots[turn_]);
  }

  // Combines the values of all threads in a fixed order. `combine` must be commutative.
  template <class T, class Combine>
  __device__ T Reduce(T value, Combine combine) {
    static_assert(kBlocks * kWarps % kWarp == 0);
    const int lane = thread() % kWarp;
    T* mailbox = NextMailbox<T>();
    value = ReduceWarp(value, combine);
    if (lane == 0) mailbox[thread() / kWarp] = value;
    Sync();
    const auto of_warp = [&](int warp) { return *InBlock(&mailbox[warp % kWarps], warp / kWarps); };
    value = of_warp(lane);
#pragma unroll
    for (int base = kWarp; base < kBlocks * kWarps; base += kWarp) {
      value = combine(value, of_warp(base + lane));
    }
    return ReduceWarp(value, combine);
  }

 private:
  template <class T, class Combine>
  __device__ static T ReduceWarp(T value, Combine combine) {
    const auto warp = cg::tiled_partition<kWarp>(cg::this_thread_block());
#pragma unroll
    for (int mask = kWarp / 2; mask > 0; mask /= 2) {
      value = combine(value, warp.shfl_xor(value, mask));
    }
    return value;
  }

  int vocabulary_;
  int size_;
  TokenId first_;
  float* values_;
  Mailboxes& mailboxes_;
  int turn_ = 0;
};

}  // namespace waybill::cuda::sampling
