// The step as kernels see it, in device memory. A graph's grids are sized for its bucket, and its
// kernels read the true counts here.
#pragma once

#include <cstdint>

#include "base/ids.h"
#include "device/sampling.h"

namespace waybill::cuda {

struct alignas(16) StepCounts {
  int32_t rows, draws, attention_tasks;
};

struct alignas(16) RowInfo {
  TokenId token;
  int32_t position;
  PageId page;            // That holds this position.
  int32_t first_partial;  // Where its segments wait to be folded, or -1 if its range is not split.
};

// Some queries of one range over some of its pages, to be done for each KV head. A query is a
// (position, head) pair, and the heads that share a KV head are adjacent queries.
struct alignas(16) AttentionTask {
  int32_t first_row, first_position;  // Of the range.
  int32_t first_query, end_query;     // Within the range.
  int32_t page_table;                 // Where the sequence's pages start in StepTable::pages.
  int32_t first_page, end_page;       // Among the sequence's.
  bool split;
};

struct StepTable {
  StepCounts* counts = nullptr;
  RowInfo* rows = nullptr;
  AttentionTask* attention_tasks = nullptr;
  PageId* pages = nullptr;
  Draw* draws = nullptr;
  LogitEdit* edits = nullptr;
  TokenId* probes = nullptr;
};

// What a step gives back, laid out as in StepResult.
struct ResultTable {
  DrawResult* draws = nullptr;
  TokenLogprob* tops = nullptr;
  float* probes = nullptr;
  uint32_t* kept_sets = nullptr;
  ExpertId* routes = nullptr;
};

}  // namespace waybill::cuda
