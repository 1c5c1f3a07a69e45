#include "cuda/step/launcher.h"

#include <numbers>

#include "cuda/sampling/sample.h"

namespace waybill::cuda {

// The side stream's own, since any number of an exchange's rounds may run beside it.
constexpr int kSideCounters = 2;

size_t PageBytes(const DecoderShape& shape) {
  return (shape.layers + shape.draft_layers) * LayerPageBytes(HeadsOf(shape));
}

Launcher::Launcher(const StepContext& context, const Bucket& bucket, Exchange* exchange)
    : context_(context),
      shape_(context.shape),
      scratch_(context.scratch),
      bucket_(bucket),
      exchange_(exchange),
      stream_(context.stream),
      rows_{.table = scratch_.tables.step,
            .count = bucket.rows,
            .draws = bucket.draws,
            .attention_warpgroups = bucket.attention_warpgroups,
            .of_ranks = bucket.rank_rows,
            .logits = scratch_.logits,
            .results = scratch_.tables.results.draws},
      residual_{.values = scratch_.residual,
                .hidden = shape_.hidden,
                .norm_epsilon = shape_.norm_epsilon} {}

RowBuffer Launcher::DenseInput(const Matrix& matrix) const {
  return scratch_.dense_input.For(matrix, rows_.count);
}

unsigned* Launcher::NextTickets() {
  if (stream_ == context_.side_stream) return scratch_.tickets + side_launches_++ % kSideCounters;
  return scratch_.tickets + kSideCounters +
         launches_with_tickets_++ % (kTicketCounters - kSideCounters);
}

void Launcher::Settle(const float* norm, const RowBuffer& out) {
  Normalize({.table = rows_.table,
             .residual = residual_,
             .settled = residual_.values,
             .norm = norm,
             .out = out},
            rows_.count, stream_);
  residual_.pending = nullptr;
  residual_.pending_experts = {};
}

void Launcher::LeavePending(float scale) {
  residual_.pending = scratch_.pending;
  residual_.scale = scale;
}

Gemm Launcher::DenseGemm(const Linear& linear, Bf16* out) {
  return {.weights = linear.weights,
          .input = DenseInput(linear.weights),
          .groups = {.counts = &rows_.table.counts->rows,
                     .most_each = rows_.count,
                     .expected_total = rows_.count},
          .output = {.values = out, .bias = linear.bias.data},
          .yields = stream_ == context_.side_stream,
          .tickets = NextTickets()};
}

void Launcher::MultiplyDense(const Linear& linear, Bf16* out) {
  Multiply(DenseGemm(linear, out), context_.multiprocessors, stream_);
}

void Launcher::RunMlp(const Mlp& mlp, Bf16* out, int multiprocessors) {
  Gemm up = DenseGemm(mlp.gate_up, scratch_.dense_output);
  Gemm down = DenseGemm(mlp.down, out);
  up.output.next = scratch_.dense_hidden.For(mlp.down.weights, rows_.count);
  if (Multiply(up, multiprocessors, stream_)) {
    down.input = up.output.next;
  } else {
    QuantizeHidden({rows_.table, scratch_.dense_output, down.input}, rows_.count, stream_);
  }
  Multiply(down, multiprocessors, stream_);
}

void Launcher::Embed(const Matrix& table) {
  cuda::Embed(
      {.table = rows_.table,
       .embedding = table,
       .scale = shape_.embedding_scale,
       .residual = residual_.values,
       .turns = scratch_.turns,
       .expert_counts = {scratch_.expert_counts, Product(shape_.moe_layers, shape_.experts)},
       .spatial_pairs = shape_.rope.spatial_pairs},
      rows_.count, stream_);
}

AttentionArguments Launcher::PrepareAttention(const AttentionBlock& block) {
  Settle(block.norm.data, DenseInput(block.qkv.weights));
  MultiplyDense(block.qkv, scratch_.dense_output);
  const Heads heads = HeadsOf(shape_);
  const AttentionArguments arguments = {
      .table = rows_.table,
      .positions_in_rows = rows_.drafted,
      .first_key = block.first_key,
      .heads = heads,
      .cache = {context_.cache + block.layer * LayerPageBytes(heads), PageBytes(shape_),
                heads.page_bytes()},
      .qkv = scratch_.dense_output,
      .q_norm = block.q_norm.data,
      .k_norm = block.k_norm.data,
      .norm_epsilon = shape_.norm_epsilon,
      .turns = scratch_.turns.values,
      .rope_pairs = scratch_.turns.pairs,
      .rope_interleaved = shape_.rope.interleaved,
      .queries = scratch_.queries,
      .scale = shape_.attention_scale * std::numbers::log2e_v<float>,
      .zeros = scratch_.zeros,
      .tickets = NextTickets(),
      .reads_once = rows_.attention_warpgroups == 1,
      .partial_outputs = scratch_.partial_outputs,
      .partial_totals = scratch_.partial_totals,
      .outputs = scratch_.attention_outputs,
      .out = DenseInput(block.out.weights)};
  PrepareHeads(arguments, rows_.count, stream_);
  return arguments;
}

void Launcher::Attend(const AttentionBlock& block) {
  const AttentionArguments arguments = PrepareAttention(block);
  cuda::Attend(arguments, rows_.attention_warpgroups, context_.multiprocessors, stream_);
  if (bucket_.splits_attention || rows_.drafted || !arguments.finishes_whole_rows()) {
    FinishHeads(arguments, rows_.count, stream_);
  }
  MultiplyDense(block.out, scratch_.pending);
  LeavePending(shape_.residual_scale);
}

void Launcher::FeedForward(const DenseBlock& block) {
  Settle(block.norm.data, DenseInput(block.mlp.gate_up.weights));
  RunMlp(block.mlp, scratch_.pending, context_.multiprocessors);
  LeavePending(shape_.residual_scale);
}

// Several draws may share a row, so the residual is left unsettled.
void Launcher::Head(const HeadBlock& block) {
  if (rows_.draws == 0) return;
  const RowBuffer input = scratch_.dense_input.For(block.weights, rows_.draws);
  Normalize({.table = rows_.table,
             .residual = residual_,
             .norm = block.norm.data,
             .out = input,
             .for_draws = true},
            rows_.draws, stream_);
  Multiply({.weights = block.weights,
            .input = input,
            .groups = {.counts = &rows_.table.counts->draws,
                       .most_each = rows_.draws,
                       .expected_total = rows_.draws},
            .output = {.logits = rows_.logits, .logit_scale = 1 / shape_.logit_divisor},
            .tickets = NextTickets()},
           context_.multiprocessors, stream_);
}

void Launcher::Sample() {
  if (rows_.draws == 0) return;
  const ResultTable& results = scratch_.tables.results;
  cuda::Sample({.logits = rows_.logits,
                .logit_stride = PaddedWidth(shape_.vocabulary),
                .vocabulary = shape_.vocabulary,
                .draw_count = &rows_.table.counts->draws,
                .draws = rows_.table.draws,
                .edits = rows_.table.edits,
                .probes = rows_.table.probes,
                .results = rows_.results,
                .tops = results.tops,
                .probe_results = results.probes,
                .kept_sets = results.kept_sets,
                .tokens_only = rows_.drafted},
               rows_.draws, stream_);
}

JoinArguments Launcher::JoinOf(const JoinBlock& block) const {
  return {.target = scratch_.tables.step,
          .target_results = scratch_.tables.results.draws,
          .drafts = scratch_.tables.drafts,
          .block = block,
          .residual = residual_,
          .turns = scratch_.turns,
          .out = DenseInput(block.projection.weights)};
}

void Launcher::JoinSuccessors(const JoinBlock& block) {
  Settle(nullptr, {});
  cuda::JoinSuccessors(JoinOf(block), rows_.count, stream_);
  MultiplyDense(block.projection, scratch_.pending);
  LeavePending(1);
  rows_.table.rows = scratch_.tables.drafts.successors;
}

void Launcher::WriteCache(const AttentionBlock& block) { PrepareAttention(block); }

void Launcher::JoinProposals(const JoinBlock& block, int draft) {
  if (draft > 0) Settle(nullptr, {});
  const DraftTable& drafts = scratch_.tables.drafts;
  const size_t first = Product(draft, drafts.capacity);
  rows_ = {.table = {.counts = drafts.counts + draft,
                     .rows = drafts.rows + first,
                     .attention_tasks = drafts.attention_tasks,
                     .pages = rows_.table.pages,
                     .draws = drafts.draws + first,
                     .edits = rows_.table.edits},
           .count = bucket_.proposals,
           .draws = bucket_.proposals,
           .of_ranks = bucket_.rank_proposals,
           .logits = scratch_.draft_logits,
           .results = drafts.results + first,
           .drafted = true};
  // WriteCache() left the projection of the step's rows where it was.
  cuda::JoinProposals(
      {.join = JoinOf(block),
       .draft = draft,
       .joined = scratch_.pending,
       .expert_counts = {scratch_.expert_counts + Product(shape_.moe_layers, shape_.experts),
                         static_cast<size_t>(shape_.experts)}},
      rows_.count, stream_);
  if (draft == 0) return;
  MultiplyDense(block.projection, scratch_.pending);
  LeavePending(1);
}

}  // namespace waybill::cuda
