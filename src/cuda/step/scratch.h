// All that a step keeps in device memory besides the weights and the cache.
#pragma once

#include "cuda/exchange/exchange.h"
#include "cuda/step/staging.h"
#include "cuda/vision/tower.h"
#include "device/arena_layout.h"

namespace waybill::cuda {

// Kernels that overlap must not share a counter, so launches take these in turn.
constexpr int kTicketCounters = 16;

// Room for a RowBuffer of any width and capacity up to those that it was laid out for.
struct RowSpace {
  std::byte* values = nullptr;
  float* scales = nullptr;

  RowBuffer For(const Matrix& matrix, int rows) const {
    return {values, scales, RoundUp(rows, kRowAlignment), GroupsOf(matrix.shape.inputs),
            matrix.shape.scheme};
  }
};

struct Scratch {
  Tables tables;
  unsigned* tickets;
  Turns turns;

  float* residual;
  Bf16* pending;
  Bf16* shared_output;
  RowSpace dense_input;
  Bf16* dense_output;     // Of the QKV projection, or of SwiGLU.
  RowSpace dense_hidden;  // SwiGLU's output where its GEMM quantizes it.
  float* logits;
  float* draft_logits;

  Bf16* queries;
  std::byte* zeros;
  float* partial_outputs;
  float2* partial_totals;
  Bf16* attention_outputs;

  int expert_row_capacity;
  float* partial_logits;
  float* partial_squares;
  int* expert_counts;  // [MoE layer, then the draft's][expert]
  ExpertId* unrecorded_routes;
  int* places;
  float* row_weights;
  std::byte* records;
  RowSpace expert_input;
  Bf16* expert_output;  // Of SwiGLU, and then of the down projection.
  ExchangeScratch exchange;

  GroupPlaces group_places;
  Bf16* image_hidden;  // Of the image experts' SwiGLU, whose rows have another stride.
  TowerScratch tower;
};

// Room for the rows of all experts when each follows the last.
int PackedExpertRows(const DecoderShape& shape, int records);

Scratch LayOutScratch(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena);

}  // namespace waybill::cuda
