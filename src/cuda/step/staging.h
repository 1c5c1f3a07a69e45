#pragma once

#include <memory>
#include <vector>

#include "cuda/attention/plan.h"
#include "cuda/drafts/drafts.h"
#include "cuda/memory.h"
#include "cuda/step/copy.h"
#include "cuda/step/table.h"
#include "device/arena_layout.h"
#include "device/device.h"

namespace waybill::cuda {

struct Tables {
  StepTable step;
  ResultTable results;
  DraftTable drafts;
};

Tables LayOutTables(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena);

// What a step's launches are sized for. Steps of one bucket can replay one graph.
struct Bucket {
  int rows = 0;
  int draws = 0;
  int attention_warpgroups = 1;
  bool splits_attention = true;  // Of any row.
  int proposals = 0;
  int drafts = 0;
  bool image_experts = false;  // Whether any row may go to one.
  // With an exchange: the rows and the proposals that each rank's slabs are sized for.
  std::vector<int> rank_rows, rank_proposals;
};

// The host's side of a step: the tables' twins in pinned memory, and the copies between the two.
class Staging {
 public:
  Staging(DecoderShape shape, const StepLimits& limits, const Tables& on_device,
          int multiprocessors);

  // Writes the step's table and the sizes of its copies. Requires that no step is running.
  void Write(const Step& step, int attention_warpgroups);

  void CopyPages(const Step& step, std::byte* cache, size_t page_bytes, cudaStream_t stream);
  void Upload(const Bucket& bucket, cudaStream_t stream) const;
  void Download(const Bucket& bucket, cudaStream_t stream) const;

  // Once the download has run.
  StepResult Read(const Step& step);

  // In the step that was last written.
  bool splits_attention() const { return splits_attention_; }

  // Which kernels can reach.
  int* out_of_step() const { return out_of_step_; }

 private:
  void LayOut(const StepLimits& limits, ArenaLayout& arena);
  void WriteRows(const Step& step, int shift, RowInfo* rows) const;
  void WriteVisionRows(const Step& step);
  void WriteDrafts(const Step& step);
  void PlanDownloads(const Step& step);

  // Adds to the copies of the step in hand.
  template <class T>
  void Send(const T* on_host, T* on_device, size_t count);

  DecoderShape shape_;
  int multiprocessors_;
  int uploads_each_step_;
  AttentionPlanner planner_;
  Tables device_;
  Tables host_;
  Copy* uploads_ = nullptr;
  Copy* downloads_ = nullptr;
  Copy* page_copies_ = nullptr;
  int* out_of_step_ = nullptr;
  std::unique_ptr<Arena> pinned_;

  uint32_t steps_ = 0;
  int uploads_written_ = 0;
  bool splits_attention_ = false;
  StepResult result_;
  std::vector<Range> draft_ranges_;
  std::vector<TokenId> drafts_;
};

}  // namespace waybill::cuda
