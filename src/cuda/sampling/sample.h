// The draws of device/sampling.h on the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/ids.h"
#include "device/sampling.h"

namespace waybill::cuda {

// All pointers are the device's. The count and the draws may be read while the kernel that makes
// the logits still runs.
struct SampleArguments {
  const float* logits = nullptr;  // Row d is draw d's. Aligned to 16 bytes, and left unchanged.
  int logit_stride = 0;           // A multiple of 256. The padding may hold anything.
  int vocabulary = 0;
  const int* draw_count = nullptr;
  const Draw* draws = nullptr;
  const LogitEdit* edits = nullptr;
  const TokenId* probes = nullptr;
  DrawResult* results = nullptr;
  TokenLogprob* tops = nullptr;
  float* probe_results = nullptr;
  uint32_t* kept_sets = nullptr;
  bool tokens_only = false;  // Leaves out the log-probabilities.
};

// The largest vocabulary that Sample() takes.
int MaxSampledVocabulary();

// Queues one kernel, which may be captured in a graph. Requires *draw_count <= draw_capacity when
// it runs, and draw_capacity > 0.
void Sample(const SampleArguments& arguments, int draw_capacity, cudaStream_t stream);

}  // namespace waybill::cuda
