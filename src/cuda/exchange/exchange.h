// Queues the kernels and hops that take a MoE layer's tokens to their experts and back.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "cuda/exchange/kernels.h"
#include "cuda/exchange/wire.h"
#include "device/arena_layout.h"

namespace waybill::cuda {

struct ExchangeScratch {
  struct Stage {
    Slabs records_out, records_in, replies_out, replies_in;
    int* places = nullptr;  // As Forward() writes them.
  };

  std::array<Stage, 2> stages;
  ExpertHome* homes = nullptr;
  std::byte* sums = nullptr;  // A header, then each of the step's rows, as a GEMM writes them.
};

ExchangeScratch LayOutExchange(const DecoderShape& shape, int rows, ArenaLayout& arena);

// The most records that one round brings to this rank's experts.
int MostArrivals(const ExchangeShape& shape);

using SentBytes = std::array<int64_t, 2>;

// Serves one pass. A layer's rounds must be run in order, each as Dispatch(), the experts and then
// Combine().
class Exchange {
 public:
  // `out_of_step` is as in Round.
  Exchange(const DecoderShape& shape, const ExchangeScratch& scratch, Wire* wire, int* out_of_step,
           cudaStream_t stream);

  struct Layer {
    int index;  // In ExchangeShape::homes.
    const StepCounts* counts;
    Records own;
    int own_rows;               // That there is room for.
    std::span<const int> rows;  // That slabs are sized for, by rank.
    int matrices;               // That this rank holds.
  };

  int Rounds(const Layer& layer) const;
  // The most records that the round brings.
  int Arrivals(const Layer& layer, int round) const;
  // The tokens of all ranks in the round.
  int Tokens(const Layer& layer, int round) const;

  void Dispatch(const Layer& layer, int round, const ExpertRows& rows);
  void Combine(const Layer& layer, int round, const ExpertRows& rows, Bf16* outputs);

  const Bf16* sums() const { return reinterpret_cast<Bf16*>(scratch_.sums + sizeof(SlabHeader)); }
  const SentBytes& sent_bytes() const { return sent_bytes_; }

  // Swaps some bytes with every peer, since NCCL connects at a first use that no graph can record.
  void WarmUp();

 private:
  int SentSlots(const Layer& layer, int round, int stage, int rank) const;
  int SlabSlots(const Layer& layer, int round, int stage) const;
  Inbox InboxOf(const Layer& layer, int round, int stage) const;
  Round RoundOf(const Layer& layer) const;
  void Hop(const Layer& layer, int round, int stage, bool replies);

  const DecoderShape& decoder_;
  const ExchangeShape& shape_;
  const ExchangeScratch& scratch_;
  Wire* wire_;
  int* out_of_step_;
  cudaStream_t stream_;
  uint32_t visit_ = 0;
  SentBytes sent_bytes_ = {};
  std::vector<Transfer> transfers_;
};

}  // namespace waybill::cuda
