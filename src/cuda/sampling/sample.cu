// One cluster for each draw. Which thread sees which token depends on the vocabulary alone, so a
// draw's bits owe nothing to its neighbours.
#include <cfloat>

#include "cuda/launch.cuh"
#include "cuda/sampling/choose.cuh"
#include "cuda/sampling/cuts.cuh"
#include "cuda/sampling/distribution.cuh"
#include "cuda/sampling/logprobs.cuh"
#include "cuda/sampling/row.cuh"
#include "cuda/sampling/sample.h"
#include "cuda/sampling/select.cuh"

namespace waybill::cuda {
namespace sampling {
namespace {

constexpr int kMaxTokensPerBlock = 50 * 1024;
static_assert(kMaxTokensPerBlock * sizeof(float) + sizeof(Mailboxes) + sizeof(SelectMemory) + 1024 <
              kMaxSharedBytes);

// What one cluster works on.
struct Job {
  const SampleArguments& arguments;
  const Draw& draw;
  const float* logits;
  Row& row;
  SelectMemory& memory;
};

__device__ float ReduceMax(Row& row, float value) {
  return row.Reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

// Infinite if any logit is not finite.
__device__ float RawPeak(Row& row) {
  float peak = -kInfinity;
  row.ForEach([&](TokenId token, float value) {
    if (token < row.vocabulary()) peak = fmaxf(peak, isfinite(value) ? value : kInfinity);
  });
  return ReduceMax(row, peak);
}

// Sets each edited token to rewrite(edit, its raw logit).
template <class Rewrite>
__device__ void RewriteEdited(const Job& job, Rewrite rewrite) {
  __syncthreads();
  for (int i = Row::thread(); i < job.draw.edits.count; i += kThreads) {
    const LogitEdit edit = job.arguments.edits[job.draw.edits.first + i];
    if (job.row.Holds(edit.token)) job.row[edit.token] = rewrite(edit, job.logits[edit.token]);
  }
  Row::Sync();
}

// Returns the new peak.
__device__ float ApplyEdits(const Job& job) {
  RewriteEdited(job, [](const LogitEdit& edit, float z) {
    // An extreme penalty or bias saturates, since +inf would make NaN of the softmax.
    const float penalized = z > 0 ? z / edit.penalty : z * edit.penalty;
    return fminf(fmaxf(-FLT_MAX, fminf(penalized, FLT_MAX)) + edit.bias, FLT_MAX);
  });
  float peak = -kInfinity;
  job.row.ForEach([&](TokenId, float value) { peak = fmaxf(peak, value); });
  return ReduceMax(job.row, peak);
}

__device__ void UndoEdits(const Job& job) {
  RewriteEdited(job, [](const LogitEdit&, float z) { return z; });
}

__device__ TokenId Choose(const Job& job, const Distribution& distribution) {
  if (job.draw.forced != kNoToken) return job.draw.forced;
  if (job.draw.temperature > 0) return ChooseRandomly(job.row, distribution, job.draw.noise_key);
  return ChooseGreedily(job.row);
}

__device__ DrawResult Report(const Job& job, const Distribution& distribution, TokenId token) {
  const auto& [arguments, draw, logits, row, memory] = job;
  const float gap = distribution.Gap(row.Fetch(token));
  const Tally tally = TallyRow(row, distribution, gap);
  const Logprobs logprobs = {distribution, logf(tally.mass)};
  WriteProbes(row, logprobs, arguments.probes + draw.probes.first, draw.probes.count,
              arguments.probe_results + draw.probes.first);
  if (draw.tops.count > 0) {
    WriteTops(row, memory, logprobs, draw.tops.count, arguments.tops + draw.tops.first);
  }
  return {.token = token, .logprob = logprobs.OfGap(gap), .rank = tally.ahead + 1};
}

__device__ DrawResult RunDraw(const Job& job) {
  const auto& [arguments, draw, logits, row, memory] = job;
  row.Load(logits);
  const float raw_peak = RawPeak(row);
  if (!isfinite(raw_peak)) return {};
  const bool edited = draw.edits.count > 0;
  const float peak = edited ? ApplyEdits(job) : raw_peak;
  if (!isfinite(peak)) return {};

  Distribution distribution(peak, draw.temperature);
  if (draw.temperature > 0) Cut(row, memory, draw, distribution);
  if (draw.kept_set >= 0) {
    const size_t first_word = Product(draw.kept_set, KeptSetWords(row.vocabulary()));
    WriteKeptSet(row, distribution, arguments.kept_sets + first_word);
  }
  const TokenId token = Choose(job, distribution);
  if (arguments.tokens_only) return {.token = token};

  if (draw.mode != LogprobMode::kProcessed) {
    if (edited) UndoEdits(job);
    distribution = Distribution(raw_peak, draw.mode == LogprobMode::kRaw ? 1 : draw.temperature);
  }
  return Report(job, distribution, token);
}

// Three blocks share an SM up to a vocabulary of 110,000, so one loads while the others compute.
__global__ void __launch_bounds__(kThreads, 3)
    SampleKernel(const __grid_constant__ SampleArguments arguments) {
  extern __shared__ float4 row_memory[];
  __shared__ Mailboxes mailboxes;
  __shared__ SelectMemory select_memory;

  const int index = static_cast<int>(blockIdx.x) / kBlocks;
  if (index >= *arguments.draw_count) return AwaitPrevious();
  const Draw draw = arguments.draws[index];
  AwaitPrevious();

  Row row(arguments.vocabulary, reinterpret_cast<float*>(row_memory), mailboxes);
  const float* logits = arguments.logits + Product(index, arguments.logit_stride);
  const DrawResult result = RunDraw({arguments, draw, logits, row, select_memory});
  if (Row::block() == 0 && Row::thread() == 0) arguments.results[index] = result;
  Row::Sync();
}

}  // namespace
}  // namespace sampling

int MaxSampledVocabulary() { return sampling::kBlocks * sampling::kMaxTokensPerBlock; }

void Sample(const SampleArguments& arguments, int draw_capacity, cudaStream_t stream) {
  const LaunchShape shape = {
      .grid = dim3(draw_capacity * sampling::kBlocks),
      .block = dim3(sampling::kThreads),
      .shared_bytes = sampling::TokensPerBlock(arguments.vocabulary) * sizeof(float),
      .cluster = sampling::kBlocks};
  Launch(sampling::SampleKernel, shape, stream, arguments);
}

}  // namespace waybill::cuda
