#include <algorithm>

#include "cuda/check.h"
#include "cuda/step/launcher.h"

namespace waybill::cuda {

// The draft layer follows the target's.
int Launcher::LayerOf(const MoeBlock& block) const {
  return block.moe_layer == kUnrecorded ? shape_.moe_layers : block.moe_layer;
}

int Launcher::ExpertStride(const MoeBlock& block) const {
  const int stride = RoundUp(rows_.count, kRowAlignment);
  const bool fits = stride * block.held_experts() <= scratch_.expert_row_capacity;
  return fits && exchange_ == nullptr ? stride : 0;
}

ExpertRows Launcher::ExpertRowsFor(const MoeBlock& block, const Matrix& matrix, int records) const {
  const int stride = ExpertStride(block);
  const int rows = stride > 0 ? stride * block.held_experts() : PackedExpertRows(shape_, records);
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

// A small step's kernels leave most of the GPU idle, so the shared experts take a stream of their
// own.
bool Launcher::SharesAside(const MoeBlock& block) const {
  return block.shared && rows_.count <= 512;
}

// Large tiles take a whole SM. With a few SMs of their own the shared experts' arithmetic hides
// behind the routed ones' reading. 0 where tiles share SMs, or too little would be hidden.
int Launcher::SideMultiprocessors(const MoeBlock& block) const {
  if (!SharesAside(block) || exchange_ != nullptr || rows_.count <= 128) return 0;
  // An SM does a row's arithmetic with a matrix about as fast as all of them read one.
  const size_t shared = MatrixBytes(block.shared.gate_up.weights.shape) +
                        MatrixBytes(block.shared.down.weights.shape);
  const size_t routed = block.gate_up.shape.count * MatrixBytes(block.gate_up.shape);
  const auto needed = static_cast<int>(RoundUp(rows_.count, 128) * shared * 7 / 8 / routed);
  return needed >= 12 && needed <= context_.multiprocessors / 3 ? RoundUp(needed, 2) : 0;
}

void Launcher::Order(cudaStream_t first, cudaStream_t then) const {
  Check(cudaEventRecord(context_.event, first));
  Check(cudaStreamWaitEvent(then, context_.event));
}

void Launcher::RunSharedAside(const MoeBlock& block) {
  stream_ = context_.side_stream;
  Normalize({.table = rows_.table,
             .residual = residual_,
             .norm = block.norm.data,
             .out = DenseInput(block.shared.gate_up.weights)},
            rows_.count, stream_);
  const int own = SideMultiprocessors(block);
  RunMlp(block.shared, scratch_.shared_output, own > 0 ? own : context_.multiprocessors);
  stream_ = context_.stream;
}

void Launcher::Route(const MoeBlock& block) {
  if (residual_.pending_experts.values != nullptr) Settle(nullptr, {});
  const bool aside = SharesAside(block);
  if (aside) Order(context_.stream, context_.side_stream);
  const bool packs = exchange_ == nullptr && ExpertStride(block) == 0;
  const ExpertOutputs outputs = OutputsOf(block);
  RouteArguments arguments = {.table = rows_.table,
                              .residual = residual_,
                              .norm = block.norm.data,
                              .router = block.router,
                              .top_k = shape_.top_k,
                              .partial_logits = scratch_.partial_logits,
                              .partial_squares = packs ? scratch_.partial_squares : nullptr,
                              .routes = outputs.routes,
                              .route_stride = outputs.route_stride,
                              .shared_input = block.shared && !aside
                                                  ? DenseInput(block.shared.gate_up.weights)
                                                  : RowBuffer{},
                              .expert_rows = ExpertRowsFor(block, block.gate_up, rows_.count),
                              .records = OwnRecords(),
                              .rank = shape_.exchange.rank};
  if (exchange_ != nullptr) arguments.expert_rows.counts = nullptr;
  ScoreExperts(arguments, rows_.count, context_.multiprocessors, stream_);
  (packs ? ChooseAndPack : ChooseExperts)(arguments, rows_.count, stream_);
}

// `tokens` are those of all ranks, which share their choices about evenly.
void Launcher::RunGroup(const MoeBlock& block, const ExpertGroup& group, int records, int tokens) {
  if (group.down.shape.count == 0) return;
  const auto multiply = [&](const Matrix& matrix, const GemmOutput& output, Needs needs,
                            int multiprocessors) {
    const ExpertRows rows = ExpertRowsFor(block, matrix, records);
    Multiply({.weights = matrix,
              .input = rows.input,
              .groups = {.counts = rows.counts + group.first_matrix,
                         .stride = rows.stride,
                         .most_each = tokens,
                         .expected_total = CeilDiv(tokens * shape_.top_k, shape_.exchange.ranks),
                         .first_row = group.first_row},
              .output = output,
              .needs = needs,
              .tickets = NextTickets()},
             multiprocessors, stream_);
  };
  const ExpertRows hidden = ExpertRowsFor(block, group.down, records);
  const bool just_counted = hidden.stride > 0 || group.first_row != nullptr;
  multiply(group.gate_up, {.values = group.hidden},
           just_counted ? Needs::kRowsAndCounts : Needs::kRows,
           context_.multiprocessors - SideMultiprocessors(block));
  QuantizeHidden({rows_.table, group.hidden, hidden.input, group.places, shape_.top_k}, records,
                 stream_);
  multiply(group.down, {.values = scratch_.expert_output, .row_weights = hidden.row_weights},
           Needs::kRows, context_.multiprocessors);
}

// The text experts go first, since their SwiGLU's rows may lie where the others' outputs will.
void Launcher::RunHeldExperts(const MoeBlock& block, int records, int tokens) {
  const GroupPlaces& split = scratch_.group_places;
  const int* text_places = bucket_.image_experts ? split.text : scratch_.places;
  const int text_matrices = block.down.shape.count;
  if (bucket_.image_experts) {
    SplitPlaces(ExpertRowsFor(block, block.gate_up, records), records * shape_.top_k, text_matrices,
                split, stream_);
  }
  RunGroup(block, {block.gate_up, block.down, text_places, scratch_.expert_output}, records,
           tokens);
  if (!bucket_.image_experts) return;
  RunGroup(block,
           {block.image_gate_up, block.image_down, split.image, scratch_.image_hidden,
            text_matrices, split.first_image_row},
           records, tokens);
}

void Launcher::RunExchange(const MoeBlock& block) {
  const Exchange::Layer layer = {.index = LayerOf(block),
                                 .counts = rows_.table.counts,
                                 .own = OwnRecords(),
                                 .own_rows = rows_.count,
                                 .rows = rows_.of_ranks,
                                 .matrices = block.held_experts()};
  for (int round = 0; round < exchange_->Rounds(layer); ++round) {
    const int records = exchange_->Arrivals(layer, round);
    const ExpertRows rows = ExpertRowsFor(block, block.gate_up, records);
    exchange_->Dispatch(layer, round, rows);
    RunHeldExperts(block, records, exchange_->Tokens(layer, round));
    exchange_->Combine(layer, round, rows, scratch_.expert_output);
  }
}

void Launcher::RunExperts(const MoeBlock& block) {
  const bool aside = SharesAside(block);
  if (block.shared && !aside) {
    RunMlp(block.shared, scratch_.shared_output, context_.multiprocessors);
  }
  // A graph keeps the branch that was recorded first in its stream, and the other's end takes 3 µs
  // to be seen. But an exchange may block the host.
  if (aside && exchange_ != nullptr) RunSharedAside(block);
  if (exchange_ != nullptr) return RunExchange(block);
  RunHeldExperts(block, rows_.count, rows_.count);
  if (aside) RunSharedAside(block);
}

void Launcher::Combine(const MoeBlock& block) {
  if (SharesAside(block)) Order(context_.side_stream, context_.stream);
  residual_.scale = shape_.residual_scale;
  residual_.pending_experts =
      exchange_ != nullptr ? ExpertOutputs{.values = exchange_->sums(), .top_k = 1, .experts = 1}
                           : OutputsOf(block);
  if (block.shared) residual_.pending_experts.shared = scratch_.shared_output;
}

}  // namespace waybill::cuda
