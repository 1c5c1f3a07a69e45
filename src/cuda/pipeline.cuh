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
  __device__ static RingControl& Make(int consumers, int producers = 1) {
    __shared__ alignas(16) std::byte storage[sizeof(RingControl)];
    auto& control = *reinterpret_cast<RingControl*>(storage);
    if (threadIdx.x < kMaxStages) {
      control.full[threadIdx.x].init(producers);
      control.empty[threadIdx.x].init(consumers);
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    return control;
  }

  // By every consumer, once it has read the stage: see AwaitReads(). That costs no more than by one
  // lane of each warp, and racecheck can follow it.
  __device__ void Release(int slot) { empty[slot].arrive(); }

  // By the producer: an empty task ends the consumers.
  __device__ void Close(Ring ring) {
    empty[ring.slot].wait(ring.phase);
    tasks[ring.slot] = {};
    full[ring.slot].arrive();
  }
};

// A release can overtake loads from the stage whose values nothing has used yet. Behind another
// kernel's loads those may wait so long that the next bulk copy lands first.
__device__ inline void AwaitReads() { cutlass::arch::fence_view_async_shared(); }

// A worker's first task is its own index. Each task then draws one ticket, so the last draw wraps
// the counter to zero for its next use.
__device__ inline int NextTask(unsigned* tickets, int tasks, int workers) {
  return tasks <= workers ? tasks : workers + static_cast<int>(atomicInc(tickets, tasks - 1));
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

// To the same place in both blocks of a cluster, and the same barrier in each.
__device__ inline void BulkCopyToPair(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

__device__ inline void BulkCopy(void* to, const void* from, int bytes, void* barrier,
                                bool once = false) {
  BulkCopy(cute::cast_smem_ptr_to_uint(to), from, bytes, cute::cast_smem_ptr_to_uint(barrier),
           once);
}

// A place in shared memory as wgmma counts it, in units of 16 bytes.
__device__ inline uint32_t MmaAddress(const void* start) {
  return cute::cast_smem_ptr_to_uint(start) / 16;
}

// The same through a shuffle. The compiler then keeps it, where it would else read a special
// register before each product.
__device__ inline uint32_t HeldMmaAddress(const void* start) {
  return __shfl_sync(kAllLanes, MmaAddress(start), 0);
}

// Describes swizzled slabs that lie `slab_bytes` apart.
__device__ inline uint64_t Descriptor(uint32_t address, int slab_bytes = 0) {
  constexpr uint32_t kSwizzle128 = 1u << 30;
  constexpr uint32_t kEightRowStride = 1024 / 16;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(address + (slab_bytes / 16 << 16)), "n"(kSwizzle128 | kEightRowStride));
  return descriptor;
}

// Keeps the compiler from moving a use of these registers across a wgmma's start or its wait.
template <class T, int kCount>
__device__ void Pin(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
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
