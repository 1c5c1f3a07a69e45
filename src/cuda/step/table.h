// The step as kernels see it, in device memory. A graph's grids are sized for its bucket, and its
// kernels read the true counts here.
#pragma once

#include <cstdint>

#include "base/ids.h"
#include "device/step.h"

namespace waybill::cuda {

struct alignas(16) StepCounts {
  int32_t rows, draws, attention_tasks;
  uint32_t step;  // As in SlabHeader.
};

struct RowInfo {
  TokenId token;
  int32_t position;
  PageId page;  // That holds this position.
  // Where its attention waits to be folded, or -1 if its range is not split. The first partial
  // holds the segments up to `first_segment`, and each later one a segment.
  int32_t first_partial, first_segment;
};

// What a row has besides, in a model with a vision tower.
struct alignas(16) VisionRow {
  RopePosition position;
  uint16_t expert_group;
  bool supplied;  // Its residual holds an image's features already.
};

// Some queries over some pages of one sequence, to be done for each KV head. A query is a
// (position, head) pair, and the heads that share a KV head are adjacent queries.
struct alignas(16) AttentionTask {
  int32_t first_row, first_position;  // Of the range.
  int32_t first_query, end_query;     // Within the range.
  int32_t page_table;                 // Where the sequence's pages start in StepTable::pages.
  int32_t first_page, end_page;       // Among the sequence's.
  bool split;
  // The rows are of several ranges that share these pages, and `first_row` is where they start in
  // StepTable::gathered_rows. All come after `first_position`, and the pages before it.
  bool gathered;
};

struct StepTable {
  StepCounts* counts = nullptr;
  RowInfo* rows = nullptr;
  AttentionTask* attention_tasks = nullptr;
  int32_t* gathered_rows = nullptr;
  PageId* pages = nullptr;
  Draw* draws = nullptr;
  LogitEdit* edits = nullptr;
  TokenId* probes = nullptr;
  VisionRow* vision_rows = nullptr;  // Null in a text model.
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
