#include <algorithm>

#include "cuda/step/launcher.h"

namespace waybill::cuda {

// The draft layer follows the target's.
int Launcher::LayerOf(const MoeBlock& block) const {
  return block.moe_layer == kUnrecorded ? shape_.moe_layers : block.moe_layer;
}

int Launcher::ExpertStride(const MoeBlock& block) const {
  const int stride = RoundUp(rows_.count, kRowAlignment);
  const bool fits = stride * block.gate_up.shape.count <= scratch_.expert_row_capacity;
  return fits && exchange_ == nullptr ? stride : 0;
}

ExpertRows Launcher::ExpertRowsFor(const MoeBlock& block, const Matrix& matrix, int records) const {
  const int stride = ExpertStride(block);
  const int rows = stride > 0 ? stride * matrix.shape.count : PackedExpertRows(shape_, records);
  return {.input = scratch_.expert_input.For(matrix, rows),
          .counts = scratch_.expert_counts + Product(LayerOf(block), shape_.experts),
          .places = scratch_.places,
          .row_weights = scratch_.row_weights,
          .stride = stride};
}

ExpertOutputs Launcher::OutputsOf(const MoeBlock& block) const {
  const bool recorded = block.moe_layer != kUnrecorded;
  return {.values = scratch_.expert_output,
          .places = scratch_.places,
          .routes = recorded
                        ? scratch_.tables.results.routes + Product(block.moe_layer, shape_.top_k)
                        : scratch_.unrecorded_routes,
          .route_stride = (recorded ? shape_.moe_layers : 1) * shape_.top_k,
          .top_k = shape_.top_k,
          .experts = shape_.experts};
}

Records Launcher::OwnRecords() const {
  const RecordLayout layout(shape_.hidden, shape_.top_k, shape_.quantization.experts);
  return {{scratch_.records, 0, rows_.count, layout.bytes}, layout, shape_.top_k};
}

// `tokens` are those of all ranks, which share their choices about evenly.
void Launcher::MultiplyExperts(const MoeBlock& block, const Matrix& matrix, int records, int tokens,
                               Needs needs) {
  const ExpertRows rows = ExpertRowsFor(block, matrix, records);
  const bool gated = matrix.shape.role == MatrixRole::kGated;
  Multiply({.weights = matrix,
            .input = rows.input,
            .groups = {.counts = rows.counts,
                       .stride = rows.stride,
                       .most_each = tokens,
                       .expected_total = CeilDiv(tokens * shape_.top_k, shape_.exchange.ranks)},
            .output = {.values = scratch_.expert_output,
                       .row_weights = gated ? nullptr : rows.row_weights},
            .needs = needs,
            .tickets = NextTickets()},
           context_.multiprocessors, context_.stream);
}

void Launcher::Route(const MoeBlock& block) {
  FinishAttention(block.shared);
  if (residual_.pending_experts.values != nullptr) Settle(nullptr, {});
  const ExpertOutputs outputs = OutputsOf(block);
  RouteArguments arguments = {
      .table = rows_.table,
      .residual = residual_,
      .norm = block.norm.data,
      .router = block.router,
      .top_k = shape_.top_k,
      .partial_logits = scratch_.partial_logits,
      .routes = outputs.routes,
      .route_stride = outputs.route_stride,
      .shared_input = block.shared ? DenseInput(block.shared.gate_up.weights) : RowBuffer{},
      .expert_rows = ExpertRowsFor(block, block.gate_up, rows_.count),
      .records = OwnRecords(),
      .rank = shape_.exchange.rank};
  if (exchange_ != nullptr) arguments.expert_rows.counts = nullptr;
  ScoreExperts(arguments, rows_.count, context_.stream);
  ChooseExperts(arguments, rows_.count, context_.stream);
  if (exchange_ == nullptr && arguments.expert_rows.stride == 0) {
    PlaceRows(arguments.records, rows_.count, arguments.expert_rows, context_.stream);
  }
  residual_.pending = nullptr;
}

// A GEMM of the routed experts and its twin of the shared ones need nothing of each other, so the
// two run side by side. The one that can load weights before its rows are ready goes first.
void Launcher::RunOwnExperts(const MoeBlock& block) {
  const Mlp& shared = block.shared;
  const int rows = rows_.count;
  if (shared) MultiplyDense(shared.gate_up, scratch_.dense_output);
  MultiplyExperts(block, block.gate_up, rows, rows,
                  shared ? Needs::kNothing : Needs::kRowsAndCounts);
  QuantizeHidden(
      {.table = rows_.table,
       .dense = shared ? HiddenRows{scratch_.dense_output, DenseInput(shared.down.weights)}
                       : HiddenRows{},
       .experts = {scratch_.expert_output, ExpertRowsFor(block, block.down, rows).input},
       .places = scratch_.places,
       .top_k = shape_.top_k,
       .early = 1 != 0},
      rows, context_.stream);
  const bool first = shared && 0 != 0;
  if (first) MultiplyDense(shared.down, scratch_.pending);
  MultiplyExperts(block, block.down, rows, rows, first ? Needs::kNothing : Needs::kRows);
  if (shared && !first) MultiplyDense(shared.down, scratch_.pending, Needs::kNothing);
}

void Launcher::RunExchange(const MoeBlock& block) {
  if (block.shared) RunMlp(block.shared);
  const Exchange::Layer layer = {.index = LayerOf(block),
                                 .counts = rows_.table.counts,
                                 .own = OwnRecords(),
                                 .own_rows = rows_.count,
                                 .rows = rows_.of_ranks,
                                 .matrices = block.gate_up.shape.count};
  for (int round = 0; round < exchange_->Rounds(layer); ++round) {
    const int records = exchange_->Arrivals(layer, round);
    const int tokens = exchange_->Tokens(layer, round);
    const ExpertRows rows = ExpertRowsFor(block, block.gate_up, records);
    exchange_->Dispatch(layer, round, rows);
    MultiplyExperts(block, block.gate_up, records, tokens, Needs::kRows);
    QuantizeHidden(
        {.table = rows_.table,
         .experts = {scratch_.expert_output, ExpertRowsFor(block, block.down, records).input},
         .places = scratch_.places,
         .top_k = shape_.top_k},
        records, context_.stream);
    MultiplyExperts(block, block.down, records, tokens, Needs::kRows);
    exchange_->Combine(layer, round, rows, scratch_.expert_output);
  }
}

void Launcher::RunExperts(const MoeBlock& block) {
  if (exchange_ != nullptr) return RunExchange(block);
  RunOwnExperts(block);
}

void Launcher::Combine(const MoeBlock& block) {
  residual_.scale = shape_.residual_scale;
  residual_.pending = block.shared ? scratch_.pending : nullptr;
  residual_.pending_experts =
      exchange_ != nullptr ? ExpertOutputs{.values = exchange_->sums(), .top_k = 1, .experts = 1}
                           : OutputsOf(block);
}

}  // namespace waybill::cuda
