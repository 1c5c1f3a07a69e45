// What the two ways to route have in common: a token's choice, and its row as experts take it.
#pragma once

#include "cuda/moe/record.cuh"
#include "cuda/moe/select.cuh"
#include "cuda/rows/residual.cuh"

namespace waybill::cuda {

// Adds the groups' products in rising order.
__device__ inline float SumPartialLogits(const RouteArguments& a, int row, int expert) {
  constexpr int kInFlight = 20;
  const int groups = GroupsOf(a.residual.hidden);
  const float* partial = a.partial_logits + Product(row, groups, a.padded_experts()) + expert;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < groups; first += kInFlight) {
    float terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      terms[i] = __ldcg(partial + min(first + i, groups - 1) * a.padded_experts());
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum += first + i < groups ? terms[i] : 0;
  }
  return sum;
}

// Writes one choice to the routes, and to the token's record if it has one.
__device__ inline void Note(const RouteArguments& a, int row, int index, Choice choice) {
  a.routes[Product(row, a.route_stride) + index] = choice.expert;
  if (a.expert_rows.stride > 0) return;
  const Record record(a.records, row);
  record.experts()[index] = choice.expert;
  record.weights()[index] = choice.weight;
  if (index == 0) record.source() = a.rank;
}

// One token's choice, in shared memory of four words for each expert.
class Chooser {
 public:
  static constexpr size_t SharedBytes(const RouteArguments& a) {
    return Product(4, a.experts(), sizeof(float));
  }

  // This thread is number `thread` of the `threads` that call Gather().
  __device__ Chooser(const RouteArguments& a, int row, float* memory, int thread, int threads)
      : a_(a), row_(row), bias_(memory), thread_(thread), threads_(threads) {
    const VisionRow* vision = a.table.vision_rows;
    first_expert_ = vision != nullptr ? vision[row].expert_group * a.experts() : 0;
#pragma unroll 1
    for (int e = thread; e < a.experts(); e += threads) {
      bias_[e] = a.router.bias.data != nullptr ? a.router.bias.data[first_expert_ + e] : 0;
    }
  }

  __device__ void Gather() const {
#pragma unroll 1
    for (int e = thread_; e < a_.experts(); e += threads_) {
      scratch().scores[e] = SumPartialLogits(a_, row_, first_expert_ + e);
    }
  }

  // By one warp that sees what was gathered. `factor` is the norm's. Lane i gets the i-th choice.
  __device__ Choice Choose(float factor) const {
    Choice choice = SelectExperts(a_.router, a_.experts(), a_.top_k, factor, bias_, scratch());
    choice.expert += first_expert_;
    return choice;
  }

 private:
  __device__ SelectionScratch scratch() const {
    auto* words = reinterpret_cast<uint32_t*>(bias_);
    return {bias_ + a_.experts(), words + 2 * a_.experts(), words + 3 * a_.experts()};
  }

  const RouteArguments& a_;
  int row_;
  float* bias_;
  int thread_, threads_;
  int first_expert_;
};

// A row on its way to the experts. Its loads start at once.
template <int kSize>
struct RoutedRow {
  PieceOf<kSize> x;
  PackedPieceOf<kSize> pending;
  float factor = 0;

  __device__ RoutedRow(const Residual& residual, int row)
      : x(LoadResidual<kSize>(residual, row)),
        pending(LoadOutputs<kSize>(residual.pending, residual.hidden, row)) {}

  // Writes the shared experts' input, and returns the routed ones'.
  __device__ PackedPieceOf<kSize> Normalize(const RouteArguments& a, int row,
                                            const PieceOf<kSize>& weights) {
    AddScaled(x, a.residual.scale, Widen(pending));
    factor = RmsNorm(x, weights, a.residual);
    if (a.shared_input.values != nullptr) {
      Store(QuantizeHeldRow(x, a.shared_input), a.shared_input, row, threadIdx.x);
    }
    return QuantizeHeldRow(x, a.expert_rows.input);
  }
};

}  // namespace waybill::cuda
