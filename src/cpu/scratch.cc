#include "cpu/scratch.h"

#include <algorithm>

namespace waybill::cpu {

Scratch::Scratch(const DecoderShape& shape, const StepLimits& limits, int threads,
                 ArenaLayout& layout)
    : exchange(shape, limits, layout), tower(shape, limits, threads, layout) {
  const size_t rows = limits.rows;
  const size_t moe_rows = shape.moe_layers > 0 ? rows : 0;
  const size_t choices = rows * shape.top_k;
  const size_t slots = ServedChoices(shape, limits);
  const size_t proposals = limits.drafts > 0 ? limits.ranges : 0;
  const int joined_width = (1 + shape.draft_layers) * shape.hidden;
  const int expert_width = std::max(shape.expert_width, shape.image_expert_width);
  const int q_width = shape.heads * shape.head_dim;
  const int qkv_width = q_width + 2 * shape.kv_heads * shape.head_dim;

  places = layout.Take<RowPlace>(rows);
  runs = layout.Take<Slice>(rows);
  turns = layout.Take<float>(rows * 4 * shape.rope.frequencies.size());
  residual = layout.Take<float>(rows * shape.hidden);
  blocks = layout.Take<RowBlock>(CeilDiv(std::max(rows, slots), kBlockRows) + shape.experts);
  dense_inputs =
      layout.TakeBytes(rows * MaxRowBytes(std::max({joined_width, q_width, shape.dense_width})));
  dense_results = layout.Take<float>(rows * std::max(qkv_width, shape.dense_width));
  attended = layout.Take<float>(rows * q_width);

  router_inputs = layout.TakeBytes(moe_rows * MaxRowBytes(shape.hidden));
  router_logits = layout.Take<float>(rows * shape.experts);
  choice_weights = layout.Take<float>(choices);
  choice_slots = layout.Take<int32_t>(ServedRows(shape, limits) * shape.top_k);
  slot_rows = layout.Take<int32_t>(slots);
  slot_weights = layout.Take<float>(slots);
  expert_inputs = layout.TakeBytes(moe_rows * MaxRowBytes(shape.hidden));
  expert_hidden = layout.Take<float>(slots * expert_width);
  down_inputs = layout.TakeBytes(slots * MaxRowBytes(expert_width));
  expert_outputs = layout.Take<float>(slots * shape.hidden);
  shared_outputs = layout.Take<float>(moe_rows * shape.hidden);

  scored_rows = layout.Take<int32_t>(rows);
  logit_rows = layout.Take<int32_t>(rows);
  logits = layout.Take<float>(Product(std::min(limits.rows, limits.draws), shape.vocabulary));

  accepted_rows = layout.Take<float>(proposals * shape.hidden);
  draft_draws = layout.Take<Draw>(proposals);
  draft_routes = layout.Take<ExpertId>(proposals * shape.top_k);
  draft_logits = layout.Take<float>(proposals * shape.vocabulary);

  routes = layout.Take<ExpertId>(choices * shape.moe_layers);
  draws = layout.Take<DrawResult>(limits.draws);
  tops = layout.Take<TokenLogprob>(limits.tops);
  probes = layout.Take<float>(limits.probes);
  kept_sets = layout.Take<uint32_t>(Product(limits.draws, KeptSetWords(shape.vocabulary)));
  drafts = layout.Take<TokenId>(proposals * limits.drafts);

  work_size =
      RoundUp(std::max<size_t>(joined_width, DrawWorkSize(shape.vocabulary)), kVirtualLanes);
  work = layout.Take<float>(threads * work_size);
}

}  // namespace waybill::cpu
