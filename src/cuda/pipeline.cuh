// What the GEMM and attention share: one thread feeds a ring of stages in shared memory with bulk
// copies, and warpgroups multiply them on the tensor cores.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cuda/warp.cuh"

namespace waybill::cuda {

namespace gmma = cute::SM90::GMMA;

constexpr int kWarpgroup = 4 * kWarp;

struct Ring {
  int slot = 0;
  uint32_t phase = 0;

  // A new barrier counts as past phase 1, so the producer finds every slot free.
  __device__ static Ring ForProducer() { return {0, 1}; }
  __device__ Ring Next(int stages) const {
    return slot + 1 == stages ? Ring{0, phase ^ 1} : Ring{slot + 1, phase};
  }
};

// `Task` tells the consumers what the stages that follow are for.
template <class Task, int kMaxStages>
struct RingControl {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];
  Task tasks[kMaxStages];  // Valid in the slot that holds a task's first stage.

  // The block's own, in shared memory. By all its threads, once.
  __device__ static RingControl& Make(int consumer_warps, int producers = 1) {
    __shared__ alignas(16) std::byte storage[sizeof(RingControl)];
    auto& control = *reinterpret_cast<RingControl*>(storage);
    if (threadIdx.x < kMaxStages) {
      control.full[threadIdx.x].init(producers);
      control.empty[threadIdx.x].init(consumer_warps);
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    return control;
  }

  // By each consumer warp, once all its lanes have read the stage.
  __device__ void Release(int slot) {
    __syncwarp();
    if (Lane() == 0) empty[slot].arrive();
  }

  // By the producer: an empty task ends the consumers.
  __device__ void Close(Ring ring) {
    empty[ring.slot].wait(ring.phase);
    tasks[ring.slot] = {};
    full[ring.slot].arrive();
  }
};

// A block's first task is its own index. Each task then draws one ticket, so the last draw wraps
// the counter to zero for its next use.
__device__ inline int NextTask(unsigned* tickets, int tasks) {
  return tasks <= gridDim.x ? tasks : static_cast<int>(gridDim.x + atomicInc(tickets, tasks - 1));
}

// What is read only `once` should leave L2 first, or it pushes out what will be read again.
__device__ inline void BulkCopy(uint32_t to, const void* from, int bytes, uint32_t barrier,
                                bool once = false) {
  using Hint = cute::TMA::CacheHintSm90;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier),
      "l"(static_cast<uint64_t>(once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL))
      : "memory");
}

__device__ inline void BulkCopy(void* to, const void* from, int bytes, void* barrier,
                                bool once = false) {
  BulkCopy(cute::cast_smem_ptr_to_uint(to), from, bytes, cute::cast_smem_ptr_to_uint(barrier),
           once);
}

// Describes swizzled slabs that lie `slab_bytes` apart. Adding 1 moves the start by 16 bytes.
__device__ inline uint64_t Descriptor(const void* start, int slab_bytes = 0) {
  constexpr uint64_t kSwizzle128 = 1ull << 62;
  constexpr uint64_t kEightRowStride = 1024ull / 16 << 32;
  return kSwizzle128 | kEightRowStride |
         (slab_bytes / 16 << 16 | cute::cast_smem_ptr_to_uint(start) / 16);
}

// Keeps the compiler from moving a use of these registers across a wgmma's start or its wait.
template <class T, int kCount>
__device__ void Pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& each : registers) cute::warpgroup_fence_operand(each);
}

// Starts one wgmma. Element i of `sums` is row lane / 4 + i / 2 % 2 * 8 of the warp's 16, and
// column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <class Mma, class Sum, int kCount, class... Operands>
__device__ void StartMma(Sum (&sums)[kCount], bool accumulate, const Operands&... operands) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Mma::fma(operands..., sums[kIndex]..., gmma::ScaleOut(accumulate));
  }(std::make_index_sequence<kCount>());
}

}  // namespace waybill::cuda
