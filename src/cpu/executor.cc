#include "cpu/executor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "device/result_sizes.h"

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
      exchange_(shape_, scratch_.exchange, kernels, pool),
      cache_(shape) {
  draw_rows_.reserve(limits.draws);
}

void CpuExecutor::Connect(const Link& link) {
  if (link.transport == nullptr) throw Error("the CPU back end needs a transport to other ranks");
  exchange_.Connect(*link.transport);
}

void CpuExecutor::Disconnect() { exchange_.Disconnect(); }

void CpuExecutor::Bind(const Arena& cache, Pass pass) {
  cache_ = PageLayout(shape_, cache.data());
  pass_ = std::move(pass);
}

void CpuExecutor::BindTower(TowerPass pass) {
  tower_.emplace(shape_, scratch_.tower, kernels_, pool_, std::move(pass));
}

StepResult CpuExecutor::Run(const Step& step) {
  step_ = &step;
  rows_ = static_cast<int>(step.tokens.size());
  draft_ = -1;
  proposals_ = static_cast<int>(step.proposals.size());
  pool_.For(static_cast<int>(step.copies.size()), [&](int i, int /*thread*/) {
    const PageCopy& copy = step.copies[i];
    std::memcpy(cache_.Page(copy.to), cache_.Page(copy.from), cache_.page_bytes());
  });
  PlaceRows();
  exchange_.BeginStep();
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

void CpuExecutor::WriteTurns(int row) {
  const Rope& rope = shape_.rope;
  if (!shape_.vision) {
    kernels_.rope_turns(signed_frequencies_, scratch_.places[row].position, rope.magnitude,
                        Turns(row));
    return;
  }
  const int size = static_cast<int>(signed_frequencies_.size());
  std::array<float, kMaxHeadDim> angles;
  for (int i = 0; i < size; ++i) {
    const int pair = rope.interleaved ? i / 2 : i % (size / 2);
    const int position = step_->positions[row].ForPair(pair, rope.spatial_pairs);
    angles[i] = static_cast<float>(position) * signed_frequencies_[i];
  }
  kernels_.rope_turns(std::span(angles).first(size), 1, rope.magnitude, Turns(row));
}

void CpuExecutor::SupplyFeatures() {
  for (const auto& [image, first_cell, rows] : step_->images) {
    std::copy_n(tower_->Features(*image) + Product(first_cell, shape_.hidden),
                Product(rows.count, shape_.hidden), Residual(rows.first));
  }
}

StepResult CpuExecutor::Results() const {
  const ResultSizes sizes(shape_, *step_);
  return {.draws = {scratch_.draws, sizes.draws},
          .tops = {scratch_.tops, sizes.tops},
          .probes = {scratch_.probes, sizes.probes},
          .kept_sets = {scratch_.kept_sets, sizes.kept_sets},
          .routes = {scratch_.routes, sizes.routes},
          .drafts = {scratch_.drafts, Product(proposals_, step_->drafts)},
          .sent_bytes = exchange_.sent_bytes()};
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
    WriteTurns(row);
  });
  SupplyFeatures();
}

void CpuExecutor::WriteCache(const AttentionBlock& block) {
  Normalize(block.norm, std::array{DenseReader(block.qkv.weights)}, rows_);
  RunLinear(block.qkv, Finish::kRound, scratch_.dense_results);
  // Neighbouring tasks are one head's rows, whose keys share cache lines.
  pool_.For(shape_.kv_heads * rows_, [&](int task, int /*thread*/) {
    const int row = task % rows_;
    kernels_.append_to_cache(Describe(row, block), task / rows_, Turns(row));
  });
}

int CpuExecutor::CutIntoRuns() {
  int runs = 0;
  for (int row = 0; row < rows_; ++row) {
    const RowPlace* place = scratch_.places + row;
    const bool follows = row > 0 && place->pages == place[-1].pages &&
                         place->position == place[-1].position + 1 &&
                         place->position % kPageTokens != 0;
    if (!follows || scratch_.runs[runs - 1].count == kRunRows) scratch_.runs[runs++] = {row, 0};
    ++scratch_.runs[runs - 1].count;
  }
  return runs;
}

void CpuExecutor::Attend(const AttentionBlock& block) {
  WriteCache(block);
  // Neighbouring tasks are one head's rows, which read the same keys.
  const int runs = CutIntoRuns();
  const size_t width = Product(shape_.heads, shape_.head_dim);
  pool_.For(shape_.kv_heads * runs, [&](int task, int /*thread*/) {
    const auto [row, count] = scratch_.runs[task % runs];
    kernels_.attend({.first = Describe(row, block),
                     .rows = count,
                     .causal = true,
                     .qkv_stride = static_cast<size_t>(block.qkv.weights.shape.outputs()),
                     .out = scratch_.attended + row * width,
                     .out_stride = width},
                    task / runs);
  });

  Quantize(scratch_.attended, rows_, DenseReader(block.out.weights));
  RunLinear(block.out, Finish::kAccumulate, scratch_.residual);
}

void CpuExecutor::FeedForward(const DenseBlock& block) {
  Normalize(block.norm, std::array{DenseReader(block.mlp.gate_up.weights)}, rows_);
  RunMlp(block.mlp, Finish::kAccumulate, scratch_.residual);
}

void CpuExecutor::Head(const HeadBlock& block) {
  if (draft_ >= 0) return RunHead(block, rows_, nullptr, scratch_.draft_logits);
  std::fill_n(scratch_.logit_rows, rows_, -1);
  int scored = 0;
  for (const int row : draw_rows_) {
    if (scratch_.logit_rows[row] >= 0) continue;
    scratch_.logit_rows[row] = scored;
    scratch_.scored_rows[scored++] = row;
  }
  RunHead(block, scored, scratch_.scored_rows, scratch_.logits);
}

void CpuExecutor::Sample() {
  if (draft_ >= 0) return SampleDrafts();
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

void CpuExecutor::RunHead(const HeadBlock& block, int rows, const int32_t* sources, float* logits) {
  const Reader head = DenseReader(block.weights);
  Normalize(block.norm, std::array{head}, rows, sources);
  Multiply({.matrix = head.matrix,
            .inputs = head.inputs,
            .finish = Finish::kDivide,
            .constant = shape_.logit_divisor,
            .out = logits},
           rows);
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

AttentionRow CpuExecutor::Describe(int row, const AttentionBlock& block) const {
  const auto [pages, position] = scratch_.places[row];
  float* qkv = scratch_.dense_results + Product(row, block.qkv.weights.shape.outputs());
  return {shape_, cache_, block, pages, position, qkv};
}

float* CpuExecutor::Residual(int row) const {
  return scratch_.residual + Product(row, shape_.hidden);
}

float* CpuExecutor::Turns(int row) const {
  return scratch_.turns + Product(row, 2, signed_frequencies_.size());
}

float* CpuExecutor::Work(int thread) const { return scratch_.work + thread * scratch_.work_size; }

std::span<const float> CpuExecutor::Logits(int row) const {
  return {scratch_.logits + Product(scratch_.logit_rows[row], shape_.vocabulary),
          static_cast<size_t>(shape_.vocabulary)};
}

}  // namespace waybill::cpu
