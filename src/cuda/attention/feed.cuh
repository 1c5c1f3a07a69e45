// The warpgroup that finds a block's tasks and brings their pages into shared memory as bf16.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/attention/fp8_page.cuh"
#include "cuda/pipeline.cuh"

namespace waybill::cuda {

struct HeadTask {
  AttentionTask task;  // No queries: no work is left.
  int kv_head;
  int keys;  // From the stage's first on.
};

constexpr int kWideningWarps = 3;

// With an FP8 cache, a third of the stages give way to as many for pages as they are stored.
template <int kDim, int kWarpgroups>
struct Pipeline {
  static constexpr int kStages = 3 * kWarpgroups * kMaxHeadDim / kDim;
  static constexpr int kFp8Stages = kStages / 3 * 2;
  static constexpr int kStageBytes = HeadPageBytes(kDim);
  // Whether a page's softmax runs while the tensor cores add the values of the page before. That
  // holds up to three stages, which decoding would rather leave to loads.
  static constexpr bool kOverlaps = kWarpgroups == 2;
  using Control = RingControl<HeadTask, kStages>;
  using Fp8Control = RingControl<HeadTask, kFp8Stages>;

  static constexpr int Stages(const Heads& heads) { return heads.fp8 ? kFp8Stages : kStages; }
  static constexpr size_t SharedBytes(const Heads& heads) {
    return Product(Stages(heads), kStageBytes + (heads.fp8 ? Fp8HeadPageBytes(kDim) : 0));
  }

  __device__ static std::byte* Keys(int slot) {
    extern __shared__ __align__(1024) std::byte memory[];
    return memory + slot * kStageBytes;
  }
  __device__ static std::byte* Values(int slot) { return Keys(slot) + kStageBytes / 2; }
  __device__ static std::byte* Stored(int slot) {
    return Keys(kFp8Stages) + slot * Fp8HeadPageBytes(kDim);
  }
};

// Beyond the last key a page may hold NaN. Scores there are masked, but values are multiplied by
// zero, so zeros are loaded in their place.
template <int kDim>
__device__ void FetchPage(const AttentionArguments& a, const std::byte* page, int keys,
                          std::byte* stage, cutlass::arch::ClusterTransactionBarrier* full) {
  constexpr int kBytes = HeadPageBytes(kDim);
  if (keys >= kPageTokens || a.heads.fp8) {
    const int bytes = a.heads.fp8 ? Fp8HeadPageBytes(kDim) : kBytes;
    full->arrive_and_expect_tx(bytes);
    return BulkCopy(stage, page, bytes, full, a.reads_once);
  }
  const int filled = keys * kSlabBytes;
  full->arrive_and_expect_tx(kBytes / 2 + kDim / 64 * filled);
#pragma unroll 1
  for (int slab = 0; slab < kBytes; slab += kPageSlabBytes) {
    BulkCopy(stage + slab, page + slab, filled, full);
    if (slab >= kBytes / 2) BulkCopy(stage + slab + filled, a.zeros, kPageSlabBytes - filled, full);
  }
}

// By one thread. `control` is that of the ring which takes pages as they are stored.
template <int kDim, class Control>
__device__ void LoadPages(const AttentionArguments& a, Control& control, int stages,
                          std::byte* (*stage_at)(int)) {
  const int tasks = a.table.counts->attention_tasks * a.heads.kv_count;
  Ring ring = Ring::ForProducer();
  for (int number = blockIdx.x; number < tasks; number = NextTask(a.tickets, tasks, gridDim.x)) {
    AttentionTask task = a.table.attention_tasks[number / a.heads.kv_count];
    const int kv_head = number % a.heads.kv_count;
    if (a.positions_in_rows) {
      task.first_position = a.table.rows[task.first_row].position;
      task.end_page = min(task.end_page, task.first_position / kPageTokens + 1);
    }
    const int keys = task.first_position + CeilDiv(task.end_query, a.heads.group());
#pragma unroll 1
    for (int page = task.first_page; page < task.end_page; ++page, ring = ring.Next(stages)) {
      const std::byte* source = a.cache.HeadPage(a.table.pages[task.page_table + page], kv_head);
      // Pages of earlier steps load while the previous kernel still runs.
      if ((page + 1) * kPageTokens > task.first_position) cudaGridDependencySynchronize();
      control.empty[ring.slot].wait(ring.phase);
      HeadTask& posted = control.tasks[ring.slot];
      if (page == task.first_page) posted = {task, kv_head};
      posted.keys = keys - page * kPageTokens;
      FetchPage<kDim>(a, source, posted.keys, stage_at(ring.slot), &control.full[ring.slot]);
    }
  }
  control.Close(ring);
}

// By the warps after the loader's. Passes each stage of an FP8 cache on, and the closing one too.
template <int kDim, class P>
__device__ void WidenPages(typename P::Fp8Control& stored, typename P::Control& control) {
  const int thread = threadIdx.x % kWarpgroup - kWarp;
  for (Ring ring;; ring = ring.Next(P::kFp8Stages)) {
    stored.full[ring.slot].wait(ring.phase);
    const int keys = stored.tasks[ring.slot].keys;
    control.empty[ring.slot].wait(ring.phase ^ 1);
    if (thread < sizeof(HeadTask) / sizeof(int)) {
      reinterpret_cast<int*>(control.tasks + ring.slot)[thread] =
          reinterpret_cast<const int*>(stored.tasks + ring.slot)[thread];
    }
    if (keys > 0) {
      WidenFp8Page<kDim, kWideningWarps * kWarp>(P::Stored(ring.slot), keys, thread,
                                                 P::Keys(ring.slot));
    }
    cutlass::arch::fence_view_async_shared();
    stored.Release(ring.slot);
    control.full[ring.slot].arrive();
    if (keys == 0) return;
  }
}

}  // namespace waybill::cuda
