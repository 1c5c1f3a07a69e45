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

int PackedExpertRows(const DecoderShape& shape, int rows) {
  return RoundUp(rows * shape.top_k, kRowAlignment) + shape.experts * kRowAlignment;
}

Scratch LayOutScratch(const DecoderShape& shape, const StepLimits& limits, ArenaLayout& arena) {
  const Heads heads = HeadsOf(shape);
  const int rows = limits.rows;
  const int choices = rows * shape.top_k;
  const int expert_rows = PackedExpertRows(shape, rows);
  const int qkv_width = (heads.count + 2 * heads.kv_count) * heads.dim;
  const int expert_width = std::max(shape.hidden, shape.expert_width);
  const Element expert_activation = shape.quantization.experts.activation;
  return {
      .tables = LayOutTables(shape, limits, arena),
      .tickets = arena.Take<unsigned>(kTicketCounters),
      .rope_frequencies = arena.Take<float>(shape.rope.frequencies.size()),
      .turns = arena.Take<float2>(Product(rows, shape.rope.frequencies.size())),

      .residual = arena.Take<float>(Product(rows, PaddedWidth(shape.hidden))),
      .pending = arena.Take<Bf16>(Product(rows, PaddedWidth(shape.hidden))),
      .dense_input =
          TakeRowSpace(arena, std::max(rows, limits.draws),
                       std::max({shape.hidden, heads.width(), shape.dense_width}), Element::kBf16),
      .dense_output =
          arena.Take<Bf16>(Product(rows, PaddedWidth(std::max(qkv_width, shape.dense_width)))),
      .logits = arena.Take<float>(Product(limits.draws, PaddedWidth(shape.vocabulary))),

      .queries = arena.Take<Bf16>(Product(rows, heads.count, heads.padded_dim())),
      .zeros = arena.TakeBytes(kPageSlabBytes),
      .partial_outputs = arena.Take<float>(Product(kMaxPartials, heads.width())),
      .partial_totals = arena.Take<float2>(Product(kMaxPartials, heads.count)),
      .attention_outputs = arena.Take<Bf16>(Product(rows, RoundUp(heads.width(), kGroupSize))),

      .expert_row_capacity = expert_rows,
      .partial_logits = arena.Take<float>(
          Product(rows, GroupsOf(shape.hidden), RoundUp(shape.experts, kRouterTile))),
      .expert_counts = arena.Take<int>(Product(shape.moe_layers, shape.experts)),
      .places = arena.Take<int>(choices),
      .row_weights = arena.Take<float>(expert_rows),
      .unplaced =
          TakeRowSpace(arena, shape.experts > 0 ? rows : 0, shape.hidden, expert_activation),
      .unplaced_weights = arena.Take<float>(choices),
      .expert_input = TakeRowSpace(arena, expert_rows, expert_width, expert_activation),
      .expert_output = arena.Take<Bf16>(Product(expert_rows, PaddedWidth(expert_width))),
  };
}

}  // namespace waybill::cuda
