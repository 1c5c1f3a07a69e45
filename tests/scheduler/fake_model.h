// A model made of hashes. Its outputs depend on every earlier slot of a sequence's pages, so a page
// that is wrongly shared, copied or reused changes them. Its draft layer checks that each of its
// own slots holds what the tokens up to there would put in it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "device/step.h"

namespace waybill {

class FakeModel {
 public:
  static constexpr int kVocabulary = 40;
  static constexpr int kMoeLayers = 2;
  static constexpr int kTopK = 1;

  // What the model knows after one more token, worked out without pages. It starts from 0.
  static uint64_t NextState(uint64_t state, TokenId token) {
    return Mix64(state ^ SlotOf(state, token));
  }
  static TokenId TokenOf(uint64_t state, uint64_t noise) {
    return static_cast<TokenId>(Mix64(state ^ noise) % kVocabulary);
  }
  static float LogprobOf(uint64_t state, TokenId token) {
    return -static_cast<float>(DeriveKey(state, token) % 4096);
  }
  static std::vector<ExpertId> RouteOf(uint64_t state) {
    return {static_cast<ExpertId>(state), static_cast<ExpertId>(state >> 16)};
  }

  // It has a draft layer if the limits have drafts, which are right `right_percent` of the time.
  FakeModel(const StepLimits& limits, int pages, int right_percent = 0)
      : limits_(limits), right_percent_(right_percent), slots_(Product(pages, kPageTokens)) {}

  // Alters what later steps compute, as new weights would.
  void Perturb() { perturbation_ = 1; }

  StepResult Run(const Step& step) {
    CheckLimits(step);
    CheckPages(step);
    for (const auto [from, to] : step.copies) {
      std::copy_n(&slots_.at(Product(from, kPageTokens)), kPageTokens,
                  &slots_.at(Product(to, kPageTokens)));
    }
    states_.clear();
    routes_.clear();
    for (const Range& range : step.ranges) RunRange(step, range);
    draws_.clear();
    tops_.assign(limits_.tops, {});
    probes_.assign(step.probes.size(), 0);
    kept_sets_.assign(Product(limits_.draws, KeptSetWords(kVocabulary)), 0);
    for (const Draw& draw : step.draws) RunDraw(step, draw);
    drafts_.clear();
    if (limits_.drafts > 0) WriteDraftSlots(step);
    for (const Proposal& proposal : step.proposals) Propose(step, proposal);
    return {draws_, tops_, probes_, kept_sets_, routes_, drafts_};
  }

  // Of the last step.
  std::vector<DrawResult>& draws() { return draws_; }

 private:
  struct Slot {
    uint64_t target = 0;
    uint64_t draft = 0;
  };

  static uint64_t SlotOf(uint64_t state, TokenId token) { return DeriveKey(state, token); }

  void CheckLimits(const Step& step) const {
    EXPECT_FALSE(step.tokens.empty());
    EXPECT_LE(step.tokens.size(), limits_.rows);
    EXPECT_LE(step.ranges.size(), limits_.ranges);
    EXPECT_LE(step.copies.size(), limits_.ranges);
    EXPECT_LE(step.draws.size(), limits_.draws);
    EXPECT_LE(step.edits.size(), limits_.edits);
    EXPECT_LE(step.probes.size(), limits_.probes);
    EXPECT_LE(step.drafts, limits_.drafts);
    EXPECT_EQ(step.drafts > 0, !step.proposals.empty());
    EXPECT_EQ(step.successors.size(), limits_.drafts > 0 ? step.tokens.size() : 0);
  }

  Slot& SlotAt(const Step& step, const Range& range, int position) {
    EXPECT_LT(position, limits_.context);
    const size_t index = range.first_page + position / kPageTokens;
    EXPECT_TRUE(&range == &step.ranges.back() || std::cmp_less(index, (&range + 1)->first_page));
    return slots_.at(Product(step.pages.at(index), kPageTokens) + position % kPageTokens);
  }

  // A page that one range writes belongs to no other, but for a draft layer's one repeated row.
  void CheckPages(const Step& step) const {
    for (const Range& range : step.ranges) {
      const int end = range.first_position + range.count;
      EXPECT_LE(end, limits_.context);
      const int first = range.first_position + (limits_.drafts > 0 ? 1 : 0);
      for (int i = first / kPageTokens; i < CeilDiv(end, kPageTokens); ++i) {
        EXPECT_EQ(std::ranges::count(step.pages, step.pages.at(range.first_page + i)), 1);
      }
    }
    std::set<PageId> destinations;
    for (const PageCopy& copy : step.copies) EXPECT_TRUE(destinations.insert(copy.to).second);
    for (const PageCopy& copy : step.copies) EXPECT_FALSE(destinations.contains(copy.from));
  }

  void RunRange(const Step& step, const Range& range) {
    uint64_t state = 0;
    for (int position = 0; position < range.first_position + range.count; ++position) {
      uint64_t& slot = SlotAt(step, range, position).target;
      const bool is_row = position >= range.first_position;
      if (is_row) slot = SlotOf(state, step.tokens.at(states_.size())) + perturbation_;
      state = Mix64(state ^ slot);
      if (!is_row) continue;
      states_.push_back(state);
      for (ExpertId id : RouteOf(state)) routes_.push_back(id);
    }
  }

  void WriteDraftSlots(const Step& step) {
    int row = 0;
    for (const Range& range : step.ranges) {
      for (int i = 1; i <= range.count; ++i, ++row) {
        const auto [token, draw] = step.successors.at(row);
        EXPECT_TRUE(draw < 0 || step.draws.at(draw).row == row);
        SlotAt(step, range, range.first_position + i).draft =
            SlotOf(states_[row], draw >= 0 ? draws_[draw].token : token);
      }
    }
  }

  void Propose(const Step& step, const Proposal& proposal) {
    const Range& range = step.ranges.at(proposal.range);
    const int last_draw = proposal.first_draw + proposal.verified;
    int draw = proposal.first_draw;
    while (draw < last_draw && draws_[draw].token == step.tokens.at(step.draws[draw].row + 1)) {
      ++draw;
    }
    int position = range.first_position + range.count - (last_draw - draw);
    uint64_t state = states_.at(step.draws.at(draw).row);
    TokenId token = draws_[draw].token;
    // Both layers' slots are the same function of the tokens up to them.
    EXPECT_EQ(SlotAt(step, range, position).draft, SlotOf(state, token));
    int wrong_slots = 0;
    for (int earlier = 1; earlier < position; ++earlier) {
      const Slot& slot = SlotAt(step, range, earlier);
      wrong_slots += slot.draft != slot.target ? 1 : 0;
    }
    EXPECT_EQ(wrong_slots, 0);

    for (int i = 0; i < step.drafts; ++i) {
      if (i > 0) SlotAt(step, range, position).draft = 0;  // Provisional.
      state = NextState(state, token);
      const uint64_t noise = DeriveKey(proposal.noise_stream, ++position);
      token = TokenOf(state, step.draws[draw].temperature > 0 ? noise : 0);
      if (std::cmp_greater_equal(Mix64(state) % 100, right_percent_)) {
        token = (token + 1) % kVocabulary;
      }
      drafts_.push_back(token);
    }
  }

  void RunDraw(const Step& step, const Draw& draw) {
    const uint64_t state = states_.at(draw.row);
    const auto edits = std::span(step.edits).subspan(draw.edits.first, draw.edits.count);
    TokenId token = TokenOf(state, draw.temperature > 0 ? draw.noise_key : 0);
    while (std::ranges::any_of(edits, [&](const LogitEdit& edit) {
      return edit.token == token && std::isinf(edit.bias);
    })) {
      token = (token + 1) % kVocabulary;
    }
    if (draw.forced != kNoToken) token = draw.forced;
    draws_.push_back({.token = token, .logprob = LogprobOf(state, token), .rank = 1});
    for (int i = 0; i < draw.tops.count; ++i) {
      tops_.at(draw.tops.first + i) = {i, LogprobOf(state, i)};
    }
    for (int i = draw.probes.first; i < draw.probes.first + draw.probes.count; ++i) {
      probes_.at(i) = LogprobOf(state, step.probes.at(i));
    }
    if (draw.kept_set >= 0) {
      kept_sets_.at(draw.kept_set * KeptSetWords(kVocabulary) + token / 32) = 1u << token % 32;
    }
  }

  StepLimits limits_;
  int right_percent_;
  uint64_t perturbation_ = 0;
  std::vector<Slot> slots_;
  std::vector<uint64_t> states_;
  std::vector<DrawResult> draws_;
  std::vector<TokenLogprob> tops_;
  std::vector<float> probes_;
  std::vector<uint32_t> kept_sets_;
  std::vector<ExpertId> routes_;
  std::vector<TokenId> drafts_;
};

}  // namespace waybill
