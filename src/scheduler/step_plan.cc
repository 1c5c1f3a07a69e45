#include "scheduler/step_plan.h"

#include <algorithm>
#include <bit>

namespace waybill {
namespace {

template <class T>
int SizeOf(const std::vector<T>& list) {
  return static_cast<int>(list.size());
}

template <class T>
Slice Append(std::vector<T>& list, std::span<const std::type_identity_t<T>> items) {
  const Slice slice{SizeOf(list), static_cast<int>(items.size())};
  list.insert(list.end(), items.begin(), items.end());
  return slice;
}

template <class T>
std::vector<T> CopyOf(std::span<const T> list, Slice slice) {
  const auto part = list.subspan(slice.first, slice.count);
  return {part.begin(), part.end()};
}

std::vector<TokenId> MembersOf(std::span<const uint32_t> set) {
  std::vector<TokenId> members;
  for (size_t i = 0; i < set.size(); ++i) {
    for (uint32_t word = set[i]; word != 0; word &= word - 1) {
      members.push_back(static_cast<TokenId>(i) * 32 + std::countr_zero(word));
    }
  }
  return members;
}

Draw SamplingDraw(const Sequence& sequence) {
  const SamplingParams& sampling = sequence.request().sampling;
  return {.noise_key = NoiseKey(*sampling.seed, sequence.choice(), sequence.size()),
          .temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .mode = sequence.request().logprobs.mode};
}

}  // namespace

void StepPlan::Clear() {
  step_.copies.clear();
  step_.ranges.clear();
  step_.tokens.clear();
  step_.pages.clear();
  step_.draws.clear();
  step_.edits.clear();
  step_.probes.clear();
  entries_.clear();
  tops_ = kept_sets_ = 0;
}

bool StepPlan::Add(Sequence& sequence) {
  const int first = sequence.residence().computed;
  const int first_row = SizeOf(step_.tokens);
  const int first_draw = SizeOf(step_.draws);
  int end = std::min(sequence.size(), first + limits_.rows - first_row);
  for (int position = sequence.FirstWantedPosition(); position < end; ++position) {
    if (!TryToAddDraw(sequence, position, first_row + position - first)) end = position;
  }
  if (end == first) return false;

  const std::span pages(sequence.residence().pages);
  const int first_page = Append(step_.pages, pages.first(CeilDiv(end, kPageTokens))).first;
  step_.ranges.push_back({.first_position = first, .count = end - first, .first_page = first_page});
  entries_.push_back({.sequence = &sequence,
                      .rows = Append(step_.tokens, sequence.tokens().subspan(first, end - first)),
                      .draws = {first_draw, SizeOf(step_.draws) - first_draw}});
  return end == sequence.size();
}

bool StepPlan::TryToAddDraw(const Sequence& sequence, int position, int row) {
  const LogprobOptions& logprobs = sequence.request().logprobs;
  const bool scores_prompt = position + 1 < sequence.size();
  if (!scores_prompt && sequence.request().stop.max_tokens == 0) return true;
  const int tops = scores_prompt ? logprobs.prompt_top : logprobs.top;
  const auto edits = scores_prompt ? std::span<const LogitEdit>() : sequence.edits();
  if (SizeOf(step_.draws) == limits_.draws || tops_ + tops > limits_.tops ||
      SizeOf(step_.edits) + std::ssize(edits) > limits_.edits ||
      SizeOf(step_.probes) + SizeOf(logprobs.probes) > limits_.probes) {
    return false;
  }
  Draw draw =
      scores_prompt ? Draw{.forced = sequence.tokens()[position + 1]} : SamplingDraw(sequence);
  draw.row = row;
  draw.edits = Append(step_.edits, edits);
  draw.probes = Append(step_.probes, logprobs.probes);
  draw.tops = {tops_, tops};
  tops_ += tops;
  if (!scores_prompt && logprobs.kept_sets) draw.kept_set = kept_sets_++;
  step_.draws.push_back(draw);
  return true;
}

ScoredToken StepPlan::ReadDraw(int index, const StepResult& result) const {
  const Draw& draw = step_.draws[index];
  const DrawResult& drawn = result.draws[index];
  ScoredToken scored{.token = drawn.token,
                     .logprob = drawn.logprob,
                     .rank = drawn.rank,
                     .tops = CopyOf(result.tops, draw.tops),
                     .probes = CopyOf(result.probes, draw.probes)};
  if (draw.kept_set >= 0) {
    const size_t words = KeptSetWords(vocabulary_);
    scored.kept_set = MembersOf(result.kept_sets.subspan(draw.kept_set * words, words));
  }
  return scored;
}

}  // namespace waybill
