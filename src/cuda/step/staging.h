#pragma once

#include <array>
#include <memory>

#include "cuda/memory.h"
#include "cuda/step/copy.h"
#include "cuda/step/table.h"
#include "device/arena_layout.h"
#include "device/device.h"

namespace waybill::cuda {

struct Tables {
  StepTable step;
  ResultTable results;
};

Tables LayOutTables(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena);

// What a step's launches are sized for. Steps of one bucket can replay one graph.
struct Bucket {
  int rows = 0;
  int draws = 0;
  int attention_warpgroups = 1;
};

// The host's side of a step: the tables' twins in pinned memory, and the copies between the two.
class Staging {
 public:
  Staging(DecoderShape shape, const StepLimits& limits, const Tables& on_device,
          int multiprocessors);

  // Writes the step's table and the sizes of its copies. Requires that no step is running. The
  // result is filled in once the download has run.
  StepResult Write(const Step& step, const Bucket& bucket);

  void CopyPages(const Step& step, std::byte* cache, size_t page_bytes, cudaStream_t stream);
  void Upload(const Bucket& bucket, cudaStream_t stream) const;
  void Download(const Bucket& bucket, cudaStream_t stream) const;

 private:
  struct Copies {
    std::array<Copy, 7> uploads;
    std::array<Copy, 5> downloads;
  };

  void LayOut(const StepLimits& limits, ArenaLayout& arena);
  int WriteRanges(const Step& step, const Bucket& bucket) const;
  StepResult PlanDownloads(const Step& step) const;

  DecoderShape shape_;
  int multiprocessors_;
  Tables device_;
  Tables host_;
  Copies* copies_ = nullptr;
  Copy* page_copies_ = nullptr;
  std::unique_ptr<Arena> pinned_;
};

}  // namespace waybill::cuda
