// The executor's MoE half-layer.
#include <algorithm>
#include <array>

#include "cpu/executor.h"
#include "quant/combine_tree.h"

namespace waybill::cpu {

void CpuExecutor::Route(const MoeBlock& block) {
  const PackedMatrix router(block.router.weights);
  const std::array readers = {Reader{router, scratch_.router_inputs},
                              Reader{PackedMatrix(block.gate_up), scratch_.expert_inputs},
                              DenseReader(block.shared.gate_up.weights)};
  Normalize(block.norm, std::span(readers).first(block.shared ? 3 : 2), rows_);
  Multiply({.matrix = router,
            .inputs = scratch_.router_inputs,
            .finish = Finish::kDivide,
            .out = scratch_.router_logits},
           rows_);
  pool_.For(rows_, [&](int row, int /*thread*/) {
    const int experts = shape_.group_experts();
    const int first = shape_.vision ? shape_.GroupOf(step_->tokens[row]) * experts : 0;
    Router of_group = block.router;
    if (of_group.bias) of_group.bias.data += first;
    const std::span logits(scratch_.router_logits + Product(row, shape_.experts) + first, experts);
    kernels_.choose_experts(of_group, logits, Routes(row, block),
                            scratch_.choice_weights + Product(row, shape_.top_k));
    for (ExpertId& id : Routes(row, block)) id += first;
  });
}

void CpuExecutor::RunExperts(const MoeBlock& block) {
  const int layers = block.moe_layer == kUnrecorded ? 1 : shape_.moe_layers;
  const RoutedRows own = {rows_, scratch_.expert_inputs, Routes(0, block).data(),
                          Product(layers, shape_.top_k), scratch_.choice_weights};
  if (shape_.exchange.ranks == 1) {
    Serve(block, own);
  } else {
    for (int first = 0, most = MostRows(); first < most; first += shape_.exchange.capacity) {
      Serve(block, exchange_.Dispatch(block, own, first));
      exchange_.Return(scratch_.choice_slots, scratch_.expert_outputs);
    }
  }
  if (block.shared) RunMlp(block.shared, Finish::kRound, scratch_.shared_outputs);
}

int CpuExecutor::MostRows() const {
  int most = rows_;
  for (const RankLoad& load : step_->loads) {
    if (draft_ < load.drafts) most = std::max(most, draft_ < 0 ? load.rows : load.proposals);
  }
  return most;
}

void CpuExecutor::Serve(const MoeBlock& block, const RoutedRows& rows) {
  const std::span<RowBlock> blocks = SortByExpert(rows, block.held_experts());
  const int text_experts = block.down.shape.count;
  const auto image = std::ranges::lower_bound(blocks, text_experts, {}, &RowBlock::index);
  for (RowBlock& each : std::span(image, blocks.end())) each.index -= text_experts;
  ServeGroup(block.gate_up, block.down, rows, {blocks.begin(), image});
  ServeGroup(block.image_gate_up, block.image_down, rows, {image, blocks.end()});
}

void CpuExecutor::ServeGroup(const Matrix& gate_up, const Matrix& down, const RoutedRows& rows,
                             std::span<const RowBlock> blocks) {
  if (blocks.empty()) return;
  const PackedMatrix packed_down(down);
  const int first = blocks.front().first;
  Multiply({.matrix = PackedMatrix(gate_up),
            .inputs = rows.inputs,
            .sources = scratch_.slot_rows,
            .out = scratch_.expert_hidden},
           blocks);
  Quantize(scratch_.expert_hidden + Product(first, down.shape.inputs),
           blocks.back().first + blocks.back().count - first,
           {packed_down, scratch_.down_inputs + first * packed_down.row_bytes()});
  Multiply({.matrix = packed_down,
            .inputs = scratch_.down_inputs,
            .weights = scratch_.slot_weights,
            .out = scratch_.expert_outputs},
           blocks);
}

std::span<RowBlock> CpuExecutor::SortByExpert(const RoutedRows& rows, int experts) {
  const auto for_each_choice = [&](const auto& visit) {
    for (int row = 0; row < rows.count; ++row) {
      for (int k = 0; k < shape_.top_k; ++k) {
        const ExpertId expert = rows.Choices(row)[k];
        if (expert != kServedElsewhere) visit(expert, row, row * shape_.top_k + k);
      }
    }
  };
  std::array<int, kMaxExperts> counts = {};
  for_each_choice([&](ExpertId expert, int /*row*/, int /*choice*/) { ++counts[expert]; });
  std::array<int, kMaxExperts> next_slots;
  RowBlock* end = scratch_.blocks;
  for (int expert = 0, slot = 0; expert < experts; slot += counts[expert++]) {
    next_slots[expert] = slot;
    end = CutIntoBlocks(expert, slot, counts[expert], end);
  }
  for_each_choice([&](ExpertId expert, int row, int choice) {
    const int slot = next_slots[expert]++;
    scratch_.slot_rows[slot] = row;
    scratch_.slot_weights[slot] = rows.weights[choice];
    scratch_.choice_slots[choice] = slot;
  });
  return {scratch_.blocks, end};
}

void CpuExecutor::Combine(const MoeBlock& block) {
  pool_.For(rows_, [&](int row, int /*thread*/) {
    Terms terms = {.packed = shape_.exchange.ranks > 1};
    if (terms.packed) {
      terms.Add(0, scratch_.exchange.sums + Product(row, shape_.hidden));
    } else {
      const int32_t* slot = scratch_.choice_slots + Product(row, shape_.top_k);
      for (const ExpertId expert : Routes(row, block)) {
        terms.Add(expert, scratch_.expert_outputs + Product(*slot++, shape_.hidden));
      }
    }
    const float* shared = scratch_.shared_outputs + Product(row, shape_.hidden);
    kernels_.combine(shape_, terms, block.shared ? shared : nullptr, Residual(row));
  });
}

std::span<ExpertId> CpuExecutor::Routes(int row, const MoeBlock& block) const {
  const size_t top_k = shape_.top_k;
  if (block.moe_layer == kUnrecorded) return {scratch_.draft_routes + row * top_k, top_k};
  return {scratch_.routes + (Product(row, shape_.moe_layers) + block.moe_layer) * top_k, top_k};
}

}  // namespace waybill::cpu
