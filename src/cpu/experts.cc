// The executor's MoE half-layer.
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
    const std::span logits(scratch_.router_logits + Product(row, shape_.experts), shape_.experts);
    kernels_.choose_experts(block.router, logits, Routes(row, block),
                            scratch_.choice_weights + Product(row, shape_.top_k));
  });
}

std::span<const RowBlock> CpuExecutor::SortByExpert(const MoeBlock& block) {
  std::array<int, kMaxExperts> counts = {};
  for (int row = 0; row < rows_; ++row) {
    for (const ExpertId expert : Routes(row, block)) ++counts[expert];
  }
  std::array<int, kMaxExperts> next_slots;
  RowBlock* end = scratch_.blocks;
  for (int expert = 0, slot = 0; expert < shape_.experts; slot += counts[expert++]) {
    next_slots[expert] = slot;
    end = CutIntoBlocks(expert, slot, counts[expert], end);
  }
  for (int row = 0, choice = 0; row < rows_; ++row) {
    for (const ExpertId expert : Routes(row, block)) {
      const int slot = next_slots[expert]++;
      scratch_.slot_rows[slot] = row;
      scratch_.slot_weights[slot] = scratch_.choice_weights[choice];
      scratch_.choice_slots[choice++] = slot;
    }
  }
  return {scratch_.blocks, end};
}

void CpuExecutor::RunExperts(const MoeBlock& block) {
  const std::span<const RowBlock> blocks = SortByExpert(block);
  const PackedMatrix down(block.down);
  Multiply({.matrix = PackedMatrix(block.gate_up),
            .inputs = scratch_.expert_inputs,
            .sources = scratch_.slot_rows,
            .out = scratch_.expert_hidden},
           blocks);
  Quantize(scratch_.expert_hidden, rows_ * shape_.top_k, {down, scratch_.down_inputs});
  Multiply({.matrix = down,
            .inputs = scratch_.down_inputs,
            .weights = scratch_.slot_weights,
            .out = scratch_.expert_outputs},
           blocks);
  if (block.shared) RunMlp(block.shared, Finish::kRound, scratch_.shared_outputs);
}

void CpuExecutor::Combine(const MoeBlock& block) {
  pool_.For(rows_, [&](int row, int /*thread*/) {
    std::array<const float*, kMaxTopK> outputs;
    for (int choice = 0; choice < shape_.top_k; ++choice) {
      const int slot = scratch_.choice_slots[row * shape_.top_k + choice];
      outputs[choice] = scratch_.expert_outputs + Product(slot, shape_.hidden);
    }
    const float* shared = scratch_.shared_outputs + Product(row, shape_.hidden);
    kernels_.combine(shape_, Routes(row, block).data(), outputs.data(),
                     block.shared ? shared : nullptr, Residual(row));
  });
}

std::span<ExpertId> CpuExecutor::Routes(int row, const MoeBlock& block) const {
  const size_t top_k = shape_.top_k;
  if (block.moe_layer == kUnrecorded) return {scratch_.draft_routes + row * top_k, top_k};
  return {scratch_.routes + (Product(row, shape_.moe_layers) + block.moe_layer) * top_k, top_k};
}

}  // namespace waybill::cpu
