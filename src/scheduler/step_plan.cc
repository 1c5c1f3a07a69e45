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

Draw SamplingDraw(const Sequence& sequence, int drawn_position) {
  const SamplingParams& sampling = sequence.request().sampling;
  return {.noise_key = NoiseKey(*sampling.seed, sequence.choice(), drawn_position),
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
  step_.successors.clear();
  step_.proposals.clear();
  step_.positions.clear();
  step_.images.clear();
  entries_.clear();
  step_.drafts = tops_ = kept_sets_ = 0;
}

bool StepPlan::Add(Sequence& sequence, int new_drafts) {
  const int first = sequence.residence().computed;
  const int first_row = SizeOf(step_.tokens);
  const int first_draw = SizeOf(step_.draws);
  int end = first + std::min(sequence.uncomputed(), limits_.rows - first_row);
  for (int position = sequence.FirstWantedPosition(); position < end; ++position) {
    if (!TryToAddDraw(sequence, position, first_row + position - first)) end = position;
  }
  if (end == first) return false;

  const bool whole = end - first == sequence.uncomputed();
  Entry entry{.sequence = &sequence,
              .rows = Append(step_.tokens, sequence.tokens().subspan(first, end - first)),
              .draws = {first_draw, SizeOf(step_.draws) - first_draw},
              .decoding = sequence.decoding()};
  if (entry.decoding) AddDrafts(entry);
  end += entry.verified;
  if (whole) TryToPropose(entry, end, new_drafts);
  if (sequence.lookahead() > 0) AddSuccessors(entry, first);
  if (limits_.image_cells > 0) sequence.request().placed_images.Describe(first, entry.rows, step_);

  const int slots = end + (entry.proposal >= 0 ? new_drafts : sequence.lookahead());
  const std::span pages(sequence.residence().pages);
  step_.ranges.push_back(
      {.first_position = first,
       .count = entry.rows.count,
       .first_page = Append(step_.pages, pages.first(CeilDiv(slots, kPageTokens))).first});
  entries_.push_back(entry);
  return whole;
}

// The slots that it may write.
int StepPlan::ReachOf(const Sequence& sequence) const {
  return std::min(SizeOf(sequence.residence().pages) * kPageTokens, limits_.context);
}

void StepPlan::AddDrafts(Entry& entry) {
  const Sequence& sequence = *entry.sequence;
  for (TokenId draft : sequence.residence().drafts) {
    const int position = sequence.size() + entry.verified;
    if (!HasRoom() || position + sequence.lookahead() >= ReachOf(sequence) ||
        !TryToAddDraw(sequence, position, SizeOf(step_.tokens))) {
      return;
    }
    step_.tokens.push_back(draft);
    ++entry.rows.count;
    ++entry.draws.count;
    ++entry.verified;
  }
}

void StepPlan::TryToPropose(Entry& entry, int end, int drafts) {
  const Sequence& sequence = *entry.sequence;
  // This step gives one token and the next another, so a draft can only be a third.
  if (drafts == 0 || sequence.tokens_left() < 3 || end + drafts > ReachOf(sequence)) return;
  entry.proposal = SizeOf(step_.proposals);
  step_.drafts = drafts;
  step_.proposals.push_back(
      {.range = SizeOf(step_.ranges),
       .first_draw = SizeOf(step_.draws) - 1 - entry.verified,
       .verified = entry.verified,
       .noise_stream = NoiseStream(*sequence.request().sampling.seed, sequence.choice())});
}

void StepPlan::AddSuccessors(const Entry& entry, int first) {
  const Sequence& sequence = *entry.sequence;
  int draw = SizeOf(step_.draws) - 1 - entry.verified;
  for (int next = first + 1; next <= first + entry.rows.count; ++next) {
    if (next < sequence.size()) {
      step_.successors.push_back({.token = sequence.tokens()[next]});
    } else if (sequence.tokens_left() > 0) {
      step_.successors.push_back({.draw = draw++});
    } else {
      step_.successors.push_back({.token = 0});  // Nothing follows, and nobody reads that slot.
    }
  }
}

// Beyond the sequence's last position, the draw is the one that follows if the drafts are right.
bool StepPlan::TryToAddDraw(const Sequence& sequence, int position, int row) {
  const LogprobOptions& logprobs = sequence.request().logprobs;
  const bool scores_prompt = position + 1 < sequence.size();
  if (!scores_prompt && sequence.tokens_left() == 0) return true;
  const int tops = scores_prompt ? logprobs.prompt_top : logprobs.top;
  if (SizeOf(step_.draws) == limits_.draws || tops_ + tops > limits_.tops ||
      SizeOf(step_.probes) + SizeOf(logprobs.probes) > limits_.probes) {
    return false;
  }
  const int first_edit = SizeOf(step_.edits);
  if (!scores_prompt) {
    const std::span drafts(sequence.residence().drafts);
    sequence.edits().AppendTo(step_.edits, drafts.first(position + 1 - sequence.size()));
  }
  if (SizeOf(step_.edits) > limits_.edits) {
    step_.edits.resize(first_edit);
    return false;
  }
  Draw draw = scores_prompt ? Draw{.forced = sequence.tokens()[position + 1]}
                            : SamplingDraw(sequence, position + 1);
  draw.row = row;
  draw.edits = {first_edit, SizeOf(step_.edits) - first_edit};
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
