#include "cuda/step/staging.h"

#include <algorithm>
#include <utility>

#include "cuda/attention/plan.h"

namespace waybill::cuda {
namespace {

template <class T>
Copy CopyOf(const T* from, T* to, size_t count) {
  return {from, to, count * sizeof(T)};
}

template <class T>
Copy Stage(const std::vector<T>& list, T* on_host, T* on_device) {
  std::ranges::copy(list, on_host);
  return CopyOf(on_host, on_device, list.size());
}

// Reads across PCIe are slow to return, so a larger step has more of them in flight.
int CopyBlocks(const Bucket& bucket) { return std::clamp(bucket.rows / 16, 2, 32); }

}  // namespace

Tables LayOutTables(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena) {
  const int pages_each = CeilDiv(limits.context, kPageTokens);
  return {
      .step = {.counts = arena.Take<StepCounts>(1),
               .rows = arena.Take<RowInfo>(limits.rows),
               .attention_tasks =
                   arena.Take<AttentionTask>(MaxAttentionTasks(HeadsOf(shape), limits)),
               .pages = arena.Take<PageId>(Product(limits.ranges, pages_each)),
               .draws = arena.Take<Draw>(limits.draws),
               .edits = arena.Take<LogitEdit>(limits.edits),
               .probes = arena.Take<TokenId>(limits.probes)},
      .results = {
          .draws = arena.Take<DrawResult>(limits.draws),
          .tops = arena.Take<TokenLogprob>(limits.tops),
          .probes = arena.Take<float>(limits.probes),
          .kept_sets = arena.Take<uint32_t>(Product(limits.draws, KeptSetWords(shape.vocabulary))),
          .routes = arena.Take<ExpertId>(Product(limits.rows, shape.moe_layers, shape.top_k))}};
}

Staging::Staging(DecoderShape shape, const StepLimits& limits, const Tables& on_device,
                 int multiprocessors)
    : shape_(std::move(shape)), multiprocessors_(multiprocessors), device_(on_device) {
  ArenaLayout measure;
  LayOut(limits, measure);
  pinned_ = AllocatePinned(measure.size());
  ArenaLayout arena(pinned_->data());
  LayOut(limits, arena);
}

void Staging::LayOut(const StepLimits& limits, ArenaLayout& arena) {
  host_ = LayOutTables(shape_, limits, arena);
  copies_ = arena.Take<Copies>(1);
  page_copies_ = arena.Take<Copy>(limits.ranges);
}

// Returns the number of attention's tasks.
int Staging::WriteRanges(const Step& step, const Bucket& bucket) const {
  int row = 0;
  for (const Range& range : step.ranges) {
    for (int i = 0; i < range.count; ++i, ++row) {
      const int position = range.first_position + i;
      host_.step.rows[row] = {.token = step.tokens[row],
                              .position = position,
                              .page = step.pages[range.first_page + position / kPageTokens]};
    }
  }
  return PlanAttention(step.ranges, HeadsOf(shape_), bucket.attention_warpgroups, multiprocessors_,
                       host_.step.rows, host_.step.attention_tasks);
}

StepResult Staging::PlanDownloads(const Step& step) const {
  int tops = 0;
  int kept_sets = 0;
  for (const Draw& draw : step.draws) {
    if (draw.tops.count > 0) tops = std::max(tops, draw.tops.first + draw.tops.count);
    kept_sets = std::max(kept_sets, draw.kept_set + 1);
  }
  const ResultTable& from = device_.results;
  const ResultTable& to = host_.results;
  const StepResult result = {
      .draws = {to.draws, step.draws.size()},
      .tops = {to.tops, static_cast<size_t>(tops)},
      .probes = {to.probes, step.probes.size()},
      .kept_sets = {to.kept_sets, Product(kept_sets, KeptSetWords(shape_.vocabulary))},
      .routes = {to.routes, Product(step.tokens.size(), shape_.moe_layers, shape_.top_k)}};
  copies_->downloads = {CopyOf(from.draws, to.draws, result.draws.size()),
                        CopyOf(from.tops, to.tops, result.tops.size()),
                        CopyOf(from.probes, to.probes, result.probes.size()),
                        CopyOf(from.kept_sets, to.kept_sets, result.kept_sets.size()),
                        CopyOf(from.routes, to.routes, result.routes.size())};
  return result;
}

StepResult Staging::Write(const Step& step, const Bucket& bucket) {
  const StepTable& from = host_.step;
  const StepTable& to = device_.step;
  *from.counts = {.rows = static_cast<int>(step.tokens.size()),
                  .draws = static_cast<int>(step.draws.size()),
                  .attention_tasks = WriteRanges(step, bucket)};
  copies_->uploads = {
      CopyOf(from.counts, to.counts, 1),
      CopyOf(from.rows, to.rows, from.counts->rows),
      CopyOf(from.attention_tasks, to.attention_tasks, from.counts->attention_tasks),
      Stage(step.pages, from.pages, to.pages),
      Stage(step.draws, from.draws, to.draws),
      Stage(step.edits, from.edits, to.edits),
      Stage(step.probes, from.probes, to.probes)};
  return PlanDownloads(step);
}

void Staging::CopyPages(const Step& step, std::byte* cache, size_t page_bytes,
                        cudaStream_t stream) {
  if (step.copies.empty()) return;
  std::ranges::transform(step.copies, page_copies_, [&](const PageCopy& copy) {
    return Copy{cache + copy.from * page_bytes, cache + copy.to * page_bytes, page_bytes};
  });
  RunCopies(page_copies_, static_cast<int>(step.copies.size()), multiprocessors_, stream);
}

void Staging::Upload(const Bucket& bucket, cudaStream_t stream) const {
  RunCopies(copies_->uploads.data(), static_cast<int>(copies_->uploads.size()), CopyBlocks(bucket),
            stream);
}

void Staging::Download(const Bucket& bucket, cudaStream_t stream) const {
  RunCopies(copies_->downloads.data(), static_cast<int>(copies_->downloads.size()),
            CopyBlocks(bucket), stream);
}

}  // namespace waybill::cuda
