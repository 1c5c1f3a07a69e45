#include "cuda/step/launcher.h"

#include "cuda/attention/attention.h"
#include "cuda/sampling/sample.h"

namespace waybill::cuda {
namespace {

RowBuffer BufferFor(const Matrix& matrix, const RowSpace& space, int rows) {
  return {space.values, space.scales, RoundUp(rows, kRowAlignment), GroupsOf(matrix.shape.inputs),
          matrix.shape.scheme};
}

int ExpertStride(const StepContext& context, int rows) {
  const int stride = RoundUp(rows, kRowAlignment);
  return stride * context.shape.experts <= context.scratch.expert_row_capacity ? stride : 0;
}

}  // namespace

size_t PageBytes(const DecoderShape& shape) {
  return shape.layers * LayerPageBytes(HeadsOf(shape));
}

Launcher::Launcher(const StepContext& context, const Bucket& bucket)
    : context_(context),
      shape_(context.shape),
      scratch_(context.scratch),
      table_(scratch_.tables.step),
      bucket_(bucket),
      expert_stride_(ExpertStride(context, bucket.rows)),
      residual_{.values = scratch_.residual,
                .hidden = shape_.hidden,
                .norm_epsilon = shape_.norm_epsilon,
                .scale = shape_.residual_scale} {}

RowBuffer Launcher::DenseInput(const Matrix& matrix) const {
  return BufferFor(matrix, scratch_.dense_input, bucket_.rows);
}

RowBuffer Launcher::ExpertInput(const Matrix& matrix) const {
  const int rows =
      expert_stride_ > 0 ? expert_stride_ * shape_.experts : PackedExpertRows(shape_, bucket_.rows);
  return BufferFor(matrix, scratch_.expert_input, rows);
}

int* Launcher::CountsOf(const MoeBlock& block) const {
  return scratch_.expert_counts + Product(block.moe_layer, shape_.experts);
}

ExpertId* Launcher::RoutesOf(const MoeBlock& block) const {
  return scratch_.tables.results.routes + Product(block.moe_layer, shape_.top_k);
}

unsigned* Launcher::NextTickets() {
  return scratch_.tickets + launches_with_tickets_++ % kTicketCounters;
}

void Launcher::Settle(const float* norm, const RowBuffer& out) {
  Normalize({.table = table_,
             .residual = residual_,
             .settled = residual_.values,
             .norm = norm,
             .out = out},
            bucket_.rows, context_.stream);
  residual_.pending = nullptr;
  residual_.pending_experts = {};
}

void Launcher::MultiplyDense(const Linear& linear, Bf16* out) {
  Multiply({.weights = linear.weights,
            .input = DenseInput(linear.weights),
            .groups = {.counts = &table_.counts->rows,
                       .most_each = bucket_.rows,
                       .most_total = bucket_.rows},
            .output = {.values = out, .bias = linear.bias.data},
            .tickets = NextTickets()},
           context_.multiprocessors, context_.stream);
}

void Launcher::MultiplyExperts(const MoeBlock& block, const Matrix& matrix,
                               const float* row_weights, Needs needs) {
  Multiply({.weights = matrix,
            .input = ExpertInput(matrix),
            .groups = {.counts = CountsOf(block),
                       .stride = expert_stride_,
                       .most_each = bucket_.rows,
                       .most_total = bucket_.rows * shape_.top_k},
            .output = {.values = scratch_.expert_output, .row_weights = row_weights},
            .needs = needs,
            .tickets = NextTickets()},
           context_.multiprocessors, context_.stream);
}

void Launcher::Embed(const Matrix& table) {
  cuda::Embed({.table = table_,
               .embedding = table,
               .scale = shape_.embedding_scale,
               .residual = scratch_.residual,
               .rope_frequencies = scratch_.rope_frequencies,
               .rope_pairs = static_cast<int>(shape_.rope.frequencies.size()),
               .rope_magnitude = shape_.rope.magnitude,
               .turns = scratch_.turns,
               .expert_counts = scratch_.expert_counts,
               .expert_count_size = shape_.moe_layers * shape_.experts},
              bucket_.rows, context_.stream);
}

void Launcher::Attend(const AttentionBlock& block) {
  Settle(block.norm.data, DenseInput(block.qkv.weights));
  MultiplyDense(block.qkv, scratch_.dense_output);
  const Heads heads = HeadsOf(shape_);
  const AttentionArguments arguments = {
      .table = table_,
      .heads = heads,
      .cache = {context_.cache + block.layer * LayerPageBytes(heads), PageBytes(shape_)},
      .qkv = scratch_.dense_output,
      .q_norm = block.q_norm.data,
      .k_norm = block.k_norm.data,
      .norm_epsilon = shape_.norm_epsilon,
      .turns = scratch_.turns,
      .rope_pairs = static_cast<int>(shape_.rope.frequencies.size()),
      .rope_interleaved = shape_.rope.interleaved,
      .queries = scratch_.queries,
      .scale = shape_.attention_scale,
      .zeros = scratch_.zeros,
      .tickets = NextTickets(),
      .partial_outputs = scratch_.partial_outputs,
      .partial_totals = scratch_.partial_totals,
      .outputs = scratch_.attention_outputs,
      .out = DenseInput(block.out.weights)};
  PrepareHeads(arguments, bucket_.rows, context_.stream);
  cuda::Attend(arguments, bucket_.attention_warpgroups, context_.multiprocessors, context_.stream);
  FinishHeads(arguments, bucket_.rows, context_.stream);
  MultiplyDense(block.out, scratch_.pending);
  residual_.pending = scratch_.pending;
}

void Launcher::FeedForward(const DenseBlock& block) {
  Settle(block.norm.data, DenseInput(block.mlp.gate_up.weights));
  MultiplyDense(block.mlp.gate_up, scratch_.dense_output);
  QuantizeHidden(
      {.table = table_, .dense = {scratch_.dense_output, DenseInput(block.mlp.down.weights)}},
      bucket_.rows, context_.stream);
  MultiplyDense(block.mlp.down, scratch_.pending);
  residual_.pending = scratch_.pending;
}

void Launcher::Route(const MoeBlock& block) {
  if (residual_.pending_experts.values != nullptr) Settle(nullptr, {});
  const RouteArguments arguments = {
      .table = table_,
      .residual = residual_,
      .norm = block.norm.data,
      .router = block.router,
      .top_k = shape_.top_k,
      .partial_logits = scratch_.partial_logits,
      .routes = RoutesOf(block),
      .route_stride = shape_.moe_layers * shape_.top_k,
      .shared_input = block.shared ? DenseInput(block.shared.gate_up.weights) : RowBuffer{},
      .expert_rows = {.input = ExpertInput(block.gate_up),
                      .counts = CountsOf(block),
                      .places = scratch_.places,
                      .row_weights = scratch_.row_weights,
                      .stride = expert_stride_,
                      .unplaced = BufferFor(block.gate_up, scratch_.unplaced, bucket_.rows),
                      .unplaced_weights = scratch_.unplaced_weights}};
  ScoreExperts(arguments, bucket_.rows, context_.stream);
  ChooseExperts(arguments, bucket_.rows, context_.stream);
  if (expert_stride_ == 0) PlaceRows(arguments, bucket_.rows, context_.stream);
  residual_.pending = nullptr;
}

// Each GEMM of the routed experts follows its twin of the shared ones, and needs nothing of it, so
// the two run side by side.
void Launcher::RunExperts(const MoeBlock& block) {
  const Mlp& shared = block.shared;
  if (shared) MultiplyDense(shared.gate_up, scratch_.dense_output);
  MultiplyExperts(block, block.gate_up, nullptr, shared ? Needs::kNothing : Needs::kRowsAndCounts);
  QuantizeHidden(
      {.table = table_,
       .dense = shared ? HiddenRows{scratch_.dense_output, DenseInput(shared.down.weights)}
                       : HiddenRows{},
       .experts = {scratch_.expert_output, ExpertInput(block.down)},
       .places = scratch_.places,
       .top_k = shape_.top_k},
      bucket_.rows, context_.stream);
  if (shared) MultiplyDense(shared.down, scratch_.pending);
  MultiplyExperts(block, block.down, scratch_.row_weights, shared ? Needs::kNothing : Needs::kRows);
}

void Launcher::Combine(const MoeBlock& block) {
  residual_.pending = block.shared ? scratch_.pending : nullptr;
  residual_.pending_experts = {.values = scratch_.expert_output,
                               .places = scratch_.places,
                               .routes = RoutesOf(block),
                               .route_stride = shape_.moe_layers * shape_.top_k,
                               .top_k = shape_.top_k,
                               .experts = shape_.experts};
}

// Several draws may share a row, so the residual is left unsettled.
void Launcher::Head(const HeadBlock& block) {
  if (bucket_.draws == 0) return;
  const RowBuffer input = BufferFor(block.weights, scratch_.dense_input, bucket_.draws);
  Normalize({.table = table_,
             .residual = residual_,
             .norm = block.norm.data,
             .out = input,
             .for_draws = true},
            bucket_.draws, context_.stream);
  Multiply({.weights = block.weights,
            .input = input,
            .groups = {.counts = &table_.counts->draws,
                       .most_each = bucket_.draws,
                       .most_total = bucket_.draws},
            .output = {.logits = scratch_.logits, .logit_scale = 1 / shape_.logit_divisor},
            .tickets = NextTickets()},
           context_.multiprocessors, context_.stream);
}

void Launcher::Sample() {
  if (bucket_.draws == 0) return;
  const ResultTable& results = scratch_.tables.results;
  cuda::Sample({.logits = scratch_.logits,
                .logit_stride = PaddedWidth(shape_.vocabulary),
                .vocabulary = shape_.vocabulary,
                .draw_count = &table_.counts->draws,
                .draws = table_.draws,
                .edits = table_.edits,
                .probes = table_.probes,
                .results = results.draws,
                .tops = results.tops,
                .probe_results = results.probes,
                .kept_sets = results.kept_sets},
               bucket_.draws, context_.stream);
}

}  // namespace waybill::cuda
