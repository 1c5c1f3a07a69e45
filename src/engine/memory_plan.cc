#include "engine/memory_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "base/arithmetic.h"
#include "base/errors.h"
#include "image/resize.h"
#include "scheduler/request.h"

namespace waybill {
namespace {

constexpr size_t kGibibyte = size_t{1} << 30;

struct Defaults {
  int sequences;
  int rows;
  int draws;  // At least this many, so that scoring a prompt is not held up by a small batch.
};
constexpr Defaults kGpuDefaults = {.sequences = 256, .rows = 8192, .draws = 256};
constexpr Defaults kCpuDefaults = {.sequences = 64, .rows = 512, .draws = 64};

// Left free on a GPU whatever the utilization, for kernels, graphs and staging while loading.
constexpr size_t kGpuReserve = kGibibyte;
// Host memory is shared with everything else, so the pool takes little of it unless asked.
constexpr size_t kMostCpuPoolBytes = 4 * kGibibyte;
// A small model would fill a GPU with pages that each cost host memory too.
constexpr size_t kMostDefaultPages = 1 << 17;

// A step's average allowance for each draw. Draws that ask for more take turns.
constexpr int kEditsPerDraw = 4096;
constexpr int kScoresPerDraw = 32;

std::string Gibibytes(size_t bytes) {
  return fmt::format("{:.2f} GiB", static_cast<double>(bytes) / kGibibyte);
}

void CheckFlag(const char* flag, std::optional<int64_t> value, int64_t least, int64_t most) {
  if (!value || (*value >= least && *value <= most)) return;
  throw ConfigError(fmt::format("{} is {}, but must be from {} to {}", flag, *value, least, most));
}

size_t UsableBytes(const EngineOptions& options, const MemoryInfo& memory, bool on_gpu) {
  if (!on_gpu) return memory.free;
  const auto share = static_cast<size_t>(options.gpu_memory_utilization * memory.total);
  return std::min(share, memory.free - std::min(memory.free, kGpuReserve));
}

// Twice what the batch can hold leaves as much again for prefixes that are not in use.
size_t DefaultPages(const EngineOptions& options, const StepLimits& limits, size_t pages_that_fit,
                    size_t page_bytes, bool on_gpu) {
  const size_t context_pages = CeilDiv<size_t>(limits.context, kPageTokens);
  size_t pages = std::min(2 * context_pages * limits.ranges, kMostDefaultPages);
  if (!on_gpu) pages = std::min({pages, pages_that_fit / 2, kMostCpuPoolBytes / page_bytes});
  return std::clamp<size_t>(std::max(pages, options.max_model_len ? context_pages : 0), 1,
                            pages_that_fit);
}

}  // namespace

int StepRows(const EngineOptions& options, bool on_gpu) {
  const Defaults& defaults = on_gpu ? kGpuDefaults : kCpuDefaults;
  return options.max_num_batched_tokens.value_or(
      std::max(defaults.rows, options.max_num_seqs.value_or(defaults.sequences)));
}

void CheckOptions(const EngineOptions& options) {
  const SpeculationOptions& speculation = options.speculation;
  CheckFlag("num_speculative_tokens", speculation.drafts, 0, kMaxDrafts);
  CheckFlag("num_model_steps", speculation.model_drafts, 0, speculation.drafts);
  CheckFlag("max_ngram_size", speculation.max_ngram, 1, kMaxNgram);
  CheckFlag("min_ngram_size", speculation.min_ngram, 1, speculation.max_ngram);
  const int least_context = speculation.uses_draft_layer() ? 2 : 1;
  CheckFlag("--max-model-len", options.max_model_len, least_context, 1 << 24);
  CheckFlag("--max-num-seqs", options.max_num_seqs, 1, 1 << 14);
  CheckFlag("--max-num-batched-tokens", options.max_num_batched_tokens, 1, 1 << 18);
  CheckFlag("--max-total-tokens", options.max_total_tokens, 1, 1 << 27);
  CheckFlag("--max-logprobs", options.max_logprobs, 0, kMaxTops);
  const double share = options.gpu_memory_utilization;
  if (!(share > 0 && share <= 1)) {
    throw ConfigError(
        fmt::format("--gpu-memory-utilization is {}, but must be above 0 and at most 1", share));
  }
}

StepLimits ChooseLimits(const EngineOptions& options, const ModelNeeds& model, bool on_gpu) {
  if (options.max_model_len > model.context) {
    throw ConfigError(
        fmt::format("--max-model-len is {}, but the model was made for {} positions; lower it",
                    *options.max_model_len, model.context));
  }
  const Defaults& defaults = on_gpu ? kGpuDefaults : kCpuDefaults;
  const int sequences = options.max_num_seqs.value_or(defaults.sequences);
  const int rows = StepRows(options, on_gpu);
  const int draws_each = 1 + options.speculation.drafts;
  const int draws = std::min(std::max(sequences * draws_each, defaults.draws), rows);
  const int vocabulary = model.shape.vocabulary;
  const int context = options.max_model_len.value_or(model.context);
  const VisionShape& vision = model.shape.vision;
  return {.rows = rows,
          .ranges = std::min(sequences, rows),
          .context = context,
          .draws = draws,
          .edits = std::max(vocabulary, draws * std::min(vocabulary, kEditsPerDraw)),
          .probes = std::max(kMaxProbes, draws * kScoresPerDraw),
          .tops = std::max(options.max_logprobs, draws * kScoresPerDraw),
          .drafts = options.speculation.model_drafts,
          .image_cells = vision ? std::min(MostCells(vision.pixels), context) : 0};
}

MemoryPlan PlanMemory(const EngineOptions& options, const ModelNeeds& model, const Device& device,
                      bool on_gpu) {
  StepLimits limits = ChooseLimits(options, model, on_gpu);
  const size_t usable = UsableBytes(options, device.memory(), on_gpu);
  const size_t scratch = device.ScratchBytes(model.shape, limits);
  const size_t page_bytes = device.PageBytes(model.shape);
  const bool reserves = options.weight_staging == WeightStaging::kReserve;
  const size_t weights = model.weight_bytes * (reserves ? 2 : 1);
  const std::string more_room = fmt::format(
      "{}{}choose a smaller --quantization, or lower --max-num-batched-tokens or --max-num-seqs",
      reserves ? "leave out --weight-staging reserve, " : "",
      on_gpu ? "raise --gpu-memory-utilization, " : "");
  if (weights + scratch + page_bytes > usable) {
    throw ConfigError(fmt::format(
        "the weights need {} and a step {}, but {} has {} to use, which leaves no cache; {}",
        Gibibytes(weights), Gibibytes(scratch), device.name(), Gibibytes(usable), more_room));
  }

  const size_t pages_that_fit = (usable - weights - scratch) / page_bytes;
  const size_t pages = options.max_total_tokens
                           ? CeilDiv<size_t>(*options.max_total_tokens, kPageTokens)
                           : DefaultPages(options, limits, pages_that_fit, page_bytes, on_gpu);
  if (pages > pages_that_fit) {
    throw ConfigError(fmt::format(
        "--max-total-tokens is {}, which needs {}, but only {} tokens fit; lower it, {}",
        *options.max_total_tokens, Gibibytes(pages * page_bytes), pages_that_fit * kPageTokens,
        more_room));
  }
  const int positions = static_cast<int>(pages) * kPageTokens;
  if (options.max_model_len > positions) {
    throw ConfigError(
        fmt::format("--max-model-len is {}, but the cache holds {} tokens; lower it, {}",
                    *options.max_model_len, positions,
                    options.max_total_tokens ? "or raise --max-total-tokens" : more_room));
  }
  limits.context = std::min(limits.context, positions);
  return {.limits = limits, .pages = static_cast<int>(pages)};
}

}  // namespace waybill
