#include "cuda/step/scratch.h"

#include <algorithm>

#include "cuda/attention/plan.h"
#include "cuda/layout.h"

namespace waybill::cuda {
namespace {

RowSpace TakeRowSpace(ArenaLayout& arena, int rows, int width, Element activation) {
  const size_t groups = Product(RoundUp(rows, kRowAlignment), GroupsOf(width));
  return {arena.TakeBytes(groups * SlabsPerGroup(activation) * kSlabBytes),
          arena.Take<float>(groups)};
}

}  // namespace

int PackedExpertRows(const DecoderShape& shape, int records) {
  const int held = shape.exchange.ranks > 1 ? shape.exchange.held_experts : shape.experts;
  return RoundUp(records * std::min(shape.top_k, held), kRowAlignment) + held * kRowAlignment;
}

Scratch LayOutScratch(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena) {
  const Heads heads = HeadsOf(shape);
  const int rows = limits.rows;
  const size_t hidden_values = Product(rows, PaddedWidth(shape.hidden));
  const int records = shape.exchange.ranks > 1 ? MostArrivals(shape.exchange) : rows;
  const int expert_rows = PackedExpertRows(shape, records);
  const int proposals = shape.draft_layers * limits.ranges;
  const int partials = MaxPartials(heads, limits);
  const auto pairs = static_cast<int>(shape.rope.frequencies.size());
  const RecordLayout record(shape.hidden, shape.top_k, shape.quantization.experts);
  const int expert_width = std::max({shape.hidden, shape.expert_width, shape.image_expert_width});
  const size_t split_choices = Product(shape.expert_groups() - 1, records, shape.top_k);
  const Element expert_activation = shape.quantization.experts.activation;
  return {
      .tables = LayOutTables(shape, limits, arena),
      .tickets = arena.Take<unsigned>(kTicketCounters),
      .turns = {arena.Take<float>(pairs), pairs, shape.rope.magnitude,
                arena.Take<float2>(Product(rows, pairs))},

      .residual = arena.Take<float>(hidden_values),
      .pending = arena.Take<Bf16>(hidden_values),
      .shared_output = arena.Take<Bf16>(hidden_values),
      .dense_input = TakeRowSpace(
          arena, std::max(rows, limits.draws),
          std::max({(1 + shape.draft_layers) * shape.hidden, heads.width(), shape.dense_width}),
          Element::kBf16),
      .dense_output = arena.Take<Bf16>(
          Product(rows, PaddedWidth(std::max(heads.projected_width(), shape.dense_width)))),
      .dense_hidden = TakeRowSpace(arena, rows, shape.dense_width, Element::kE4m3),
      .logits = arena.Take<float>(Product(limits.draws, PaddedWidth(shape.vocabulary))),
      .draft_logits = arena.Take<float>(Product(proposals, PaddedWidth(shape.vocabulary))),

      .queries = arena.Take<Bf16>(Product(rows, heads.count, heads.padded_dim())),
      .zeros = arena.TakeBytes(kPageSlabBytes),
      .partial_outputs = arena.Take<float>(Product(partials, heads.width())),
      .partial_totals = arena.Take<float2>(Product(partials, heads.count)),
      .attention_outputs = arena.Take<Bf16>(Product(rows, RoundUp(heads.width(), kGroupSize))),

      .expert_row_capacity = expert_rows,
      .partial_logits = arena.Take<float>(
          Product(rows, GroupsOf(shape.hidden), RoundUp(shape.experts, kRouterTile))),
      .partial_squares = arena.Take<float>(Product(rows, GroupsOf(shape.hidden))),
      .expert_counts = arena.Take<int>(Product(shape.moe_layers + 1, shape.experts)),
      .unrecorded_routes = arena.Take<ExpertId>(Product(proposals, shape.top_k)),
      .places = arena.Take<int>(Product(records, shape.top_k)),
      .row_weights = arena.Take<float>(expert_rows),
      .records = arena.TakeBytes(shape.experts > 0 ? Product(rows, record.bytes) : 0),
      .expert_input = TakeRowSpace(arena, expert_rows, expert_width, expert_activation),
      .expert_output = arena.Take<Bf16>(Product(expert_rows, PaddedWidth(expert_width))),
      .exchange = LayOutExchange(shape, rows, arena),

      .group_places = {arena.Take<int>(split_choices), arena.Take<int>(split_choices),
                       arena.Take<int>(1)},
      .image_hidden =
          arena.Take<Bf16>(Product(expert_rows, RoundUp(shape.image_expert_width, kGroupSize))),
      .tower = LayOutTower(shape, limits, arena),
  };
}

}  // namespace waybill::cuda
