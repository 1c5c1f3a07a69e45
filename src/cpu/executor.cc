#include "cpu/executor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "quant/combine_tree.h"

namespace waybill::cpu {
namespace {

// One for each element that turns, as Kernels::append_to_cache wants its angles.
std::vector<float> SignedFrequencies(const Rope& rope) {
  const size_t pairs = rope.frequencies.size();
  std::vector<float> frequencies(2 * pairs);
  for (size_t i = 0; i < pairs; ++i) {
    frequencies[rope.interleaved ? 2 * i : i] = -rope.frequencies[i];
    frequencies[rope.interleaved ? 2 * i + 1 : i + pairs] = rope.frequencies[i];
  }
  return frequencies;
}

Scratch LayOut(const DecoderShape& shape, const StepLimits& limits, int threads, Arena& arena) {
  ArenaLayout layout(arena.data());
  return {shape, limits, threads, layout};
}

// Returns the end of what it wrote.
RowBlock* CutIntoBlocks(int index, int first, int count, RowBlock* blocks) {
  for (int done = 0; done < count; done += kBlockRows) {
    *blocks++ = {index, first + done, std::min(kBlockRows, count - done)};
  }
  return blocks;
}

}  // namespace

size_t CpuExecutor::ScratchBytes(const DecoderShape& shape, const StepLimits& limits, int threads) {
  ArenaLayout layout;
  const Scratch unplaced(shape, limits, threads, layout);
  return layout.size();
}

CpuExecutor::CpuExecutor(const DecoderShape& shape, const StepLimits& limits,
                         const Kernels& kernels, ThreadPool& pool)
    : shape_(shape),
      kernels_(kernels),
      pool_(pool),
      signed_frequencies_(SignedFrequencies(shape.rope)),
      arena_(ArenaTag::kScratch, ScratchBytes(shape, limits, pool.threads())),
      scratch_(LayOut(shape, limits, pool.threads(), arena_)),
      cache_(shape) {
  draw_rows_.reserve(limits.draws);
}

void CpuExecutor::Bind(const Arena& cache, Pass pass) {
  cache_ = PageLayout(shape_, cache.data());
  pass_ = std::move(pass);
}

StepResult CpuExecutor::Run(const Step& step) {
  step_ = &step;
  rows_ = static_cast<int>(step.tokens.size());
  pool_.For(static_cast<int>(step.copies.size()), [&](int i, int /*thread*/) {
    const PageCopy& copy = step.copies[i];
    std::memcpy(cache_.Page(copy.to), cache_.Page(copy.from), cache_.page_bytes());
  });
  PlaceRows();
  pass_(*this);
  return Results();
}

void CpuExecutor::PlaceRows() {
  RowPlace* place = scratch_.places;
  for (const Range& range : step_->ranges) {
    for (int i = 0; i < range.count; ++i) {
      *place++ = {step_->pages.data() + range.first_page, range.first_position + i};
    }
  }
  draw_rows_.clear();
  for (const Draw& draw : step_->draws) draw_rows_.push_back(draw.row);
}

StepResult CpuExecutor::Results() const {
  int tops = 0;
  int kept_sets = 0;
  for (const Draw& draw : step_->draws) {
    tops = std::max(tops, draw.tops.first + draw.tops.count);
    kept_sets = std::max(kept_sets, draw.kept_set + 1);
  }
  return {.draws = {scratch_.draws, step_->draws.size()},
          .tops = {scratch_.tops, static_cast<size_t>(tops)},
          .probes = {scratch_.probes, step_->probes.size()},
          .kept_sets = {scratch_.kept_sets, Product(kept_sets, KeptSetWords(shape_.vocabulary))},
          .routes = {scratch_.routes, Product(rows_, shape_.moe_layers, shape_.top_k)}};
}

std::vector<float> CpuExecutor::ReadLogits() {
  std::vector<float> logits;
  for (const int row : draw_rows_) {
    logits.insert(logits.end(), Logits(row).begin(), Logits(row).end());
  }
  return logits;
}

std::vector<float> CpuExecutor::ReadResidual() { return {Residual(0), Residual(rows_)}; }

void CpuExecutor::Embed(const Matrix& table) {
  const PackedMatrix packed(table);
  pool_.For(rows_, [&](int row, int /*thread*/) {
    kernels_.embed(packed, step_->tokens[row], shape_.embedding_scale, Residual(row));
    kernels_.rope_turns(signed_frequencies_, scratch_.places[row].position, shape_.rope.magnitude,
                        Turns(row));
  });
}

void CpuExecutor::Attend(const AttentionBlock& block) {
  Normalize(block.norm, std::array{DenseReader(block.qkv.weights)}, rows_);
  RunLinear(block.qkv, Finish::kRound, scratch_.dense_results);

  const auto describe = [&](int row) {
    const auto [pages, position] = scratch_.places[row];
    float* qkv = scratch_.dense_results + Product(row, block.qkv.weights.shape.outputs());
    return AttentionRow{shape_, cache_, block, pages, position, qkv};
  };
  pool_.For(rows_,
            [&](int row, int /*thread*/) { kernels_.append_to_cache(describe(row), Turns(row)); });
  // Neighbouring tasks are one head's rows, which read the same keys.
  pool_.For(shape_.kv_heads * rows_, [&](int task, int /*thread*/) {
    const int row = task % rows_;
    kernels_.attend(describe(row), task / rows_,
                    scratch_.attended + Product(row, shape_.heads, shape_.head_dim));
  });

  Quantize(scratch_.attended, rows_, DenseReader(block.out.weights));
  RunLinear(block.out, Finish::kAccumulate, scratch_.residual);
}

void CpuExecutor::FeedForward(const DenseBlock& block) {
  Normalize(block.norm, std::array{DenseReader(block.mlp.gate_up.weights)}, rows_);
  RunMlp(block.mlp, Finish::kAccumulate, scratch_.residual);
}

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

void CpuExecutor::Head(const HeadBlock& block) {
  std::fill_n(scratch_.logit_rows, rows_, -1);
  int scored = 0;
  for (const int row : draw_rows_) {
    if (scratch_.logit_rows[row] >= 0) continue;
    scratch_.logit_rows[row] = scored;
    scratch_.scored_rows[scored++] = row;
  }
  const Reader head = DenseReader(block.weights);
  Normalize(block.norm, std::array{head}, scored, scratch_.scored_rows);
  Multiply({.matrix = head.matrix,
            .inputs = head.inputs,
            .finish = Finish::kDivide,
            .constant = shape_.logit_divisor,
            .out = scratch_.logits},
           scored);
}

void CpuExecutor::Sample() {
  pool_.For(static_cast<int>(step_->draws.size()), [&](int i, int thread) {
    const Draw& draw = step_->draws[i];
    const int words = KeptSetWords(shape_.vocabulary);
    scratch_.draws[i] = kernels_.draw({
        .draw = draw,
        .logits = Logits(draw.row),
        .edits = std::span(step_->edits).subspan(draw.edits.first, draw.edits.count),
        .probes = std::span(step_->probes).subspan(draw.probes.first, draw.probes.count),
        .work = Work(thread),
        .tops = std::span(scratch_.tops + draw.tops.first, draw.tops.count),
        .probe_logprobs = scratch_.probes + draw.probes.first,
        .kept_set =
            draw.kept_set < 0 ? nullptr : scratch_.kept_sets + Product(draw.kept_set, words),
    });
  });
}

void CpuExecutor::Normalize(const Vector& norm, std::span<const Reader> readers, int rows,
                            const int32_t* sources) {
  pool_.For(rows, [&](int row, int thread) {
    const std::span residual(Residual(sources == nullptr ? row : sources[row]), shape_.hidden);
    kernels_.normalize(residual, norm.data, shape_.norm_epsilon, Work(thread));
    for (const auto& [matrix, inputs] : readers) {
      kernels_.quantize(Work(thread), matrix, inputs + row * matrix.row_bytes());
    }
  });
}

void CpuExecutor::Quantize(const float* values, int rows, const Reader& reader) {
  pool_.For(rows, [&](int row, int /*thread*/) {
    kernels_.quantize(values + Product(row, reader.matrix.shape.inputs), reader.matrix,
                      reader.inputs + row * reader.matrix.row_bytes());
  });
}

void CpuExecutor::Multiply(const Gemm& gemm, std::span<const RowBlock> blocks) {
  const int panels = gemm.matrix.panels;
  pool_.For(static_cast<int>(blocks.size()) * panels, [&](int task, int /*thread*/) {
    kernels_.multiply(gemm, blocks[task / panels], task % panels);
  });
}

void CpuExecutor::Multiply(const Gemm& gemm, int rows) {
  Multiply(gemm, {scratch_.blocks, CutIntoBlocks(0, 0, rows, scratch_.blocks)});
}

void CpuExecutor::RunLinear(const Linear& linear, Finish finish, float* out) {
  Multiply({.matrix = PackedMatrix(linear.weights),
            .inputs = scratch_.dense_inputs,
            .bias = linear.bias.data,
            .finish = finish,
            .constant = shape_.residual_scale,
            .out = out},
           rows_);
}

void CpuExecutor::RunMlp(const Mlp& mlp, Finish finish, float* out) {
  RunLinear(mlp.gate_up, Finish::kRound, scratch_.dense_results);
  Quantize(scratch_.dense_results, rows_, DenseReader(mlp.down.weights));
  RunLinear(mlp.down, finish, out);
}

CpuExecutor::Reader CpuExecutor::DenseReader(const Matrix& matrix) const {
  return {PackedMatrix(matrix), scratch_.dense_inputs};
}

float* CpuExecutor::Residual(int row) const {
  return scratch_.residual + Product(row, shape_.hidden);
}

float* CpuExecutor::Turns(int row) const {
  return scratch_.turns + Product(row, 2, signed_frequencies_.size());
}

float* CpuExecutor::Work(int thread) const { return scratch_.work + thread * scratch_.work_size; }

std::span<ExpertId> CpuExecutor::Routes(int row, const MoeBlock& block) const {
  const size_t index = Product(row, shape_.moe_layers) + block.moe_layer;
  return {scratch_.routes + index * shape_.top_k, static_cast<size_t>(shape_.top_k)};
}

std::span<const float> CpuExecutor::Logits(int row) const {
  return {scratch_.logits + Product(scratch_.logit_rows[row], shape_.vocabulary),
          static_cast<size_t>(shape_.vocabulary)};
}

}  // namespace waybill::cpu
