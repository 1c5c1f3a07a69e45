// Gives a token its rows among the experts' once all tokens are counted. By a whole block.
#pragma once

#include "cuda/moe/record.cuh"
#include "quant/combine_tree.h"

namespace waybill::cuda {

class Placer {
 public:
  __device__ Placer(const Records& records, const ExpertRows& rows, int token)
      : record_(records, token),
        rows_(rows),
        top_k_(records.top_k),
        own_(rows.places + token * top_k_),
        unsettled_(Lane() < top_k_ ? __ldcg(own_ + Lane()) : kNoPlace) {}

  // False if the token has no place. The warps share out its choices.
  __device__ bool Settle() const {
    if (__syncthreads_and(unsettled_ == kNoPlace)) return false;
    for (int choice = WarpIndex(); choice < top_k_; choice += blockDim.x / kWarp) {
      int place = __shfl_sync(kAllLanes, unsettled_, choice);
      if (place != kNoPlace) {
        int before = 0;
        for (int m = Lane(); m < place >> kRowBits; m += kWarp) {
          before += RoundUp(rows_.counts[m], kRowAlignment);
        }
        place = __reduce_add_sync(kAllLanes, before) + place % (1 << kRowBits);
        if (Lane() == 0) rows_.row_weights[place] = record_.weights()[choice];
      }
      if (Lane() == 0) own_[choice] = Settled()[choice] = place;
    }
    return true;
  }

  __device__ void Copy(const PackedPiece& packed) const {
    __syncthreads();
    for (int choice = 0; choice < top_k_; ++choice) {
      const int place = Settled()[choice];
      if (place != kNoPlace) Store(packed, rows_.input, place, threadIdx.x);
    }
  }

 private:
  __device__ static int* Settled() {
    __shared__ int places[kMaxTopK];
    return places;
  }

  Record record_;
  const ExpertRows& rows_;
  int top_k_;
  int* own_;
  int unsettled_;
};

}  // namespace waybill::cuda
