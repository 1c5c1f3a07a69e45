// A model made of hashes. Its outputs depend on every earlier slot of a sequence's pages, so a page
// that is wrongly shared, copied or reused changes them.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>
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

  FakeModel(const StepLimits& limits, int pages)
      : limits_(limits), slots_(Product(pages, kPageTokens)) {}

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
    return {draws_, tops_, probes_, kept_sets_, routes_};
  }

  // Of the last step.
  std::vector<DrawResult>& draws() { return draws_; }

 private:
  static uint64_t SlotOf(uint64_t state, TokenId token) { return DeriveKey(state, token); }

  void CheckLimits(const Step& step) const {
    EXPECT_FALSE(step.tokens.empty());
    EXPECT_LE(step.tokens.size(), limits_.rows);
    EXPECT_LE(step.ranges.size(), limits_.ranges);
    EXPECT_LE(step.copies.size(), limits_.ranges);
    EXPECT_LE(step.draws.size(), limits_.draws);
    EXPECT_LE(step.edits.size(), limits_.edits);
    EXPECT_LE(step.probes.size(), limits_.probes);
  }

  // A page that one range writes belongs to no other.
  void CheckPages(const Step& step) const {
    for (const Range& range : step.ranges) {
      const int end = range.first_position + range.count;
      EXPECT_LE(end, limits_.context);
      for (int i = range.first_position / kPageTokens; i < CeilDiv(end, kPageTokens); ++i) {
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
      const PageId page = step.pages.at(range.first_page + position / kPageTokens);
      uint64_t& slot = slots_.at(Product(page, kPageTokens) + position % kPageTokens);
      const bool is_row = position >= range.first_position;
      if (is_row) slot = SlotOf(state, step.tokens.at(states_.size())) + perturbation_;
      state = Mix64(state ^ slot);
      if (!is_row) continue;
      states_.push_back(state);
      for (ExpertId id : RouteOf(state)) routes_.push_back(id);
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
  uint64_t perturbation_ = 0;
  std::vector<uint64_t> slots_;
  std::vector<uint64_t> states_;
  std::vector<DrawResult> draws_;
  std::vector<TokenLogprob> tops_;
  std::vector<float> probes_;
  std::vector<uint32_t> kept_sets_;
  std::vector<ExpertId> routes_;
};

}  // namespace waybill
