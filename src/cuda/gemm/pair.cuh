// How the two blocks of a cluster stay on the same tiles. The first draws each ticket and posts it
// to the second. One mailbox is enough: a stage is refilled only when both blocks have released it,
// and a tile is longer than the ring, so the second has read a ticket before the next is drawn.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/gemm/problem.cuh"

namespace waybill::cuda::gemm {

class Pair {
 public:
  // By all threads of both blocks, after their rings are made.
  __device__ static void Meet() {
    if (threadIdx.x == 0) OwnMailbox().posted.init(1);
    cutlass::arch::fence_barrier_init();
    cute::cluster_sync();
  }

  __device__ int NextTile(unsigned* tickets, int tiles) {
    Mailbox& mailbox = OwnMailbox();
    if (RankInPair() == 0) {
      const int tile = NextTask(tickets, tiles, gridDim.x / 2);
      cute::store_shared_remote(tile, cute::cast_smem_ptr_to_uint(&mailbox.tile),
                                cute::cast_smem_ptr_to_uint(&mailbox.posted), 1);
      return tile;
    }
    mailbox.posted.arrive_and_expect_tx(sizeof(mailbox.tile));
    mailbox.posted.wait(phase_);
    phase_ ^= 1;
    return mailbox.tile;
  }

  // A block may not exit while the other has yet to release a stage of it.
  __device__ static void Part(const Problem& p, Control& control, Ring closed) {
    for (int i = 1; i < p.tiling.stages; ++i) {
      closed = closed.Next(p.tiling.stages);
      control.empty[closed.slot].wait(closed.phase);
    }
  }

 private:
  struct Mailbox {
    cutlass::arch::ClusterTransactionBarrier posted;
    int tile;
  };

  __device__ static Mailbox& OwnMailbox() {
    __shared__ alignas(Mailbox) std::byte storage[sizeof(Mailbox)];
    return *reinterpret_cast<Mailbox*>(storage);
  }

  uint32_t phase_ = 0;
};

}  // namespace waybill::cuda::gemm
