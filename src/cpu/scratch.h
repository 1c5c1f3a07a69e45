#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/exchange_scratch.h"
#include "cpu/kernels.h"
#include "cpu/tower.h"
#include "device/arena_layout.h"

namespace waybill::cpu {

// Where a row of the step lies in its sequence.
struct RowPlace {
  const PageId* pages;
  int position;
};

// All that a step writes but the cache. A slot is one choice of one row that this rank serves, and
// slots are sorted by expert. Rows lie as close as their width of the moment allows, and bf16
// values are held as floats.
struct Scratch {
  Scratch(const DecoderShape& shape, const StepLimits& limits, int threads, ArenaLayout& layout);

  RowPlace* places;
  Slice* runs;   // Of rows that attend together.
  float* turns;  // [row][cosines, sines]
  float* residual;
  RowBlock* blocks;         // Of the current GEMM.
  std::byte* dense_inputs;  // Quantized rows for the next dense layer.
  float* dense_results;     // q, k and v, or SwiGLU's output.
  float* attended;

  std::byte* router_inputs;
  float* router_logits;
  float* choice_weights;  // [row][top_k]
  int32_t* choice_slots;  // [served row][top_k]
  int32_t* slot_rows;
  float* slot_weights;
  std::byte* expert_inputs;  // By row. The next three are by slot.
  float* expert_hidden;
  std::byte* down_inputs;
  float* expert_outputs;
  float* shared_outputs;
  ExchangeScratch exchange;
  TowerScratch tower;

  int32_t* scored_rows;  // The rows that have a draw, each once.
  int32_t* logit_rows;   // For each row of the step, its place among those, or -1.
  float* logits;

  float* accepted_rows;  // [proposal][hidden], on their way to the start of the residual.
  Draw* draft_draws;     // [proposal]
  ExpertId* draft_routes;
  float* draft_logits;

  ExpertId* routes;
  DrawResult* draws;
  TokenLogprob* tops;
  float* probes;
  uint32_t* kept_sets;
  TokenId* drafts;

  size_t work_size;
  float* work;  // [thread][work_size]
};

}  // namespace waybill::cpu
