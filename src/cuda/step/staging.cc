#include "cuda/step/staging.h"

#include <algorithm>
#include <utility>

#include "device/result_sizes.h"

namespace waybill::cuda {
namespace {

constexpr int kUploads = 8;
constexpr int kDraftUploads = 5;
constexpr int kDownloads = 6;

template <class T>
Copy CopyOf(const T* from, T* to, size_t count) {
  return {from, to, count * sizeof(T)};
}

template <class T>
T* Staged(const std::vector<T>& list, T* on_host) {
  std::ranges::copy(list, on_host);
  return on_host;
}

// Each block reads the list of copies across PCIe, where reads of one address take turns.
int CopyBlocks(const Bucket& bucket) { return std::clamp(bucket.rows / 64, 1, 8); }

DraftTable LayOutDrafts(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena) {
  if (shape.draft_layers == 0) return {};
  const size_t all = Product(limits.drafts, limits.ranges);
  return {.counts = arena.Take<StepCounts>(kMaxDrafts),
          .successors = arena.Take<RowInfo>(limits.rows),
          .proposals = arena.Take<ProposalInfo>(limits.ranges),
          .planned_rows = arena.Take<RowInfo>(limits.ranges),
          .attention_tasks = arena.Take<AttentionTask>(MaxAttentionTasks(HeadsOf(shape), limits)),
          .rows = arena.Take<RowInfo>(all),
          .draws = arena.Take<Draw>(all),
          .results = arena.Take<DrawResult>(all),
          .capacity = limits.ranges};
}

}  // namespace

Tables LayOutTables(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena) {
  const int pages_each = CeilDiv(limits.context + shape.draft_layers, kPageTokens);
  return {
      .step = {.counts = arena.Take<StepCounts>(1),
               .rows = arena.Take<RowInfo>(limits.rows),
               .attention_tasks =
                   arena.Take<AttentionTask>(MaxAttentionTasks(HeadsOf(shape), limits)),
               .gathered_rows = arena.Take<int32_t>(limits.rows),
               .pages = arena.Take<PageId>(Product(limits.ranges, pages_each)),
               .draws = arena.Take<Draw>(limits.draws),
               .edits = arena.Take<LogitEdit>(limits.edits),
               .probes = arena.Take<TokenId>(limits.probes),
               .vision_rows = shape.vision ? arena.Take<VisionRow>(limits.rows) : nullptr},
      .results = {.draws = arena.Take<DrawResult>(limits.draws),
                  .tops = arena.Take<TokenLogprob>(limits.tops),
                  .probes = arena.Take<float>(limits.probes),
                  .kept_sets =
                      arena.Take<uint32_t>(Product(limits.draws, KeptSetWords(shape.vocabulary))),
                  .routes =
                      arena.Take<ExpertId>(Product(limits.rows, shape.moe_layers, shape.top_k))},
      .drafts = LayOutDrafts(shape, limits, arena)};
}

Staging::Staging(DecoderShape shape, const StepLimits& limits, const Tables& on_device,
                 int multiprocessors)
    : shape_(std::move(shape)),
      multiprocessors_(multiprocessors),
      uploads_each_step_(kUploads + shape_.draft_layers * kDraftUploads + (shape_.vision ? 1 : 0)),
      planner_(HeadsOf(shape_), limits, multiprocessors),
      device_(on_device) {
  ArenaLayout measure;
  LayOut(limits, measure);
  pinned_ = AllocatePinned(measure.size());
  ArenaLayout arena(pinned_->data());
  LayOut(limits, arena);
  draft_ranges_.reserve(limits.ranges);
  drafts_.reserve(Product(limits.ranges, limits.drafts));
}

void Staging::LayOut(const StepLimits& limits, ArenaLayout& arena) {
  host_ = LayOutTables(shape_, limits, arena);
  uploads_ = arena.Take<Copy>(uploads_each_step_);
  downloads_ = arena.Take<Copy>(kDownloads);
  page_copies_ = arena.Take<Copy>(limits.ranges);
  out_of_step_ = arena.Take<int>(1);
}

template <class T>
void Staging::Send(const T* on_host, T* on_device, size_t count) {
  uploads_[uploads_written_++] = CopyOf(on_host, on_device, count);
}

// The step's rows, `shift` positions further on.
void Staging::WriteRows(const Step& step, int shift, RowInfo* rows) const {
  int row = 0;
  for (const Range& range : step.ranges) {
    for (int i = 0; i < range.count; ++i, ++row) {
      const int position = range.first_position + i + shift;
      rows[row] = {.token = step.tokens[row],
                   .position = position,
                   .page = step.pages[range.first_page + position / kPageTokens]};
    }
  }
}

void Staging::WriteVisionRows(const Step& step) {
  VisionRow* rows = host_.step.vision_rows;
  for (size_t row = 0; row < step.tokens.size(); ++row) {
    rows[row] = {step.positions[row], static_cast<uint16_t>(shape_.GroupOf(step.tokens[row]))};
  }
  for (const ImageRows& image : step.images) {
    for (int i = 0; i < image.rows.count; ++i) rows[image.rows.first + i].supplied = true;
  }
  Send(rows, device_.step.vision_rows, step.tokens.size());
}

void Staging::WriteDrafts(const Step& step) {
  const DraftTable& from = host_.drafts;
  const DraftTable& to = device_.drafts;
  WriteRows(step, /*shift=*/1, from.successors);
  for (size_t row = 0; row < step.successors.size(); ++row) {
    const Successor& next = step.successors[row];
    from.successors[row].token = next.token != kNoToken ? next.token : ~next.draw;
  }
  draft_ranges_.clear();
  for (const Proposal& proposal : step.proposals) {
    const Range& range = step.ranges[proposal.range];
    from.proposals[draft_ranges_.size()] = {proposal.noise_stream, proposal.first_draw,
                                            proposal.verified, range.first_page};
    draft_ranges_.push_back(
        {range.first_position + range.count + step.drafts - 1, 1, range.first_page});
  }
  const StepTable planned = {.rows = from.planned_rows, .attention_tasks = from.attention_tasks};
  const int tasks = planner_.Write(draft_ranges_, {}, /*warpgroups=*/1, planned).tasks;
  const int proposals = static_cast<int>(step.proposals.size());
  for (int draft = 0; draft < kMaxDrafts; ++draft) {
    from.counts[draft] = draft < step.drafts ? StepCounts{proposals, proposals, tasks, steps_}
                                             : StepCounts{.step = steps_};
  }
  Send(from.counts, to.counts, kMaxDrafts);
  Send(from.successors, to.successors, step.tokens.size());
  Send(from.proposals, to.proposals, proposals);
  Send(from.planned_rows, to.planned_rows, proposals);
  Send(from.attention_tasks, to.attention_tasks, tasks);
}

void Staging::PlanDownloads(const Step& step) {
  const ResultSizes sizes(shape_, step);
  const ResultTable& from = device_.results;
  const ResultTable& to = host_.results;
  result_ = {.draws = {to.draws, sizes.draws},
             .tops = {to.tops, sizes.tops},
             .probes = {to.probes, sizes.probes},
             .kept_sets = {to.kept_sets, sizes.kept_sets},
             .routes = {to.routes, sizes.routes}};
  const std::array<Copy, kDownloads> copies = {
      CopyOf(from.draws, to.draws, result_.draws.size()),
      CopyOf(from.tops, to.tops, result_.tops.size()),
      CopyOf(from.probes, to.probes, result_.probes.size()),
      CopyOf(from.kept_sets, to.kept_sets, result_.kept_sets.size()),
      CopyOf(from.routes, to.routes, result_.routes.size()),
      CopyOf(device_.drafts.results, host_.drafts.results,
             Product(step.drafts, host_.drafts.capacity))};
  std::ranges::copy(copies, downloads_);
}

void Staging::Write(const Step& step, int attention_warpgroups) {
  const StepTable& from = host_.step;
  const StepTable& to = device_.step;
  WriteRows(step, /*shift=*/0, from.rows);
  const auto plan = planner_.Write(step.ranges, step.pages, attention_warpgroups, from);
  *from.counts = {.rows = static_cast<int>(step.tokens.size()),
                  .draws = static_cast<int>(step.draws.size()),
                  .attention_tasks = plan.tasks,
                  .step = ++steps_};
  splits_attention_ = plan.partials > 0;
  uploads_written_ = 0;
  Send(from.counts, to.counts, 1);
  Send(from.rows, to.rows, step.tokens.size());
  Send(from.attention_tasks, to.attention_tasks, plan.tasks);
  Send(from.gathered_rows, to.gathered_rows, plan.gathered_rows);
  Send(Staged(step.pages, from.pages), to.pages, step.pages.size());
  Send(Staged(step.draws, from.draws), to.draws, step.draws.size());
  Send(Staged(step.edits, from.edits), to.edits, step.edits.size());
  Send(Staged(step.probes, from.probes), to.probes, step.probes.size());
  if (shape_.vision) WriteVisionRows(step);
  if (shape_.draft_layers > 0) WriteDrafts(step);
  PlanDownloads(step);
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
  RunCopies(uploads_, uploads_each_step_, CopyBlocks(bucket), stream);
}

void Staging::Download(const Bucket& bucket, cudaStream_t stream) const {
  RunCopies(downloads_, kDownloads, CopyBlocks(bucket), stream);
}

StepResult Staging::Read(const Step& step) {
  if (*out_of_step_ != 0) {
    throw Error("a rank sent a slab that is not of this step, so the ranks are out of step");
  }
  drafts_.clear();
  for (size_t proposal = 0; proposal < step.proposals.size(); ++proposal) {
    for (int draft = 0; draft < step.drafts; ++draft) {
      const size_t index = Product(draft, host_.drafts.capacity) + proposal;
      drafts_.push_back(std::max(host_.drafts.results[index].token, 0));
    }
  }
  result_.drafts = drafts_;
  return result_;
}

}  // namespace waybill::cuda
