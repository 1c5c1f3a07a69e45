// Cases that need tokens which end inside a character, as a byte-level vocabulary has.
#include "server/generation/choice_text.h"

#include <gmock/gmock.h>

namespace waybill {
namespace {

using testing::ElementsAre;

// The text that each of these tokens releases, when the last one comes with `finish`.
std::vector<std::string> Pieces(const std::vector<std::string>& tokens, const std::string& stop,
                                const Finish& finish, bool include_stop = false) {
  std::vector<Vocabulary::Token> entries;
  entries.reserve(tokens.size());
  for (const std::string& bytes : tokens) entries.push_back({.bytes = bytes});
  const Vocabulary vocabulary(entries);
  const StopConditions conditions{.strings = {stop}};
  ChoiceText text(vocabulary, conditions, {.include_stop = include_stop});
  std::vector<std::string> pieces;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    const ScoredToken token{.token = id};
    const bool last = id + 1 == vocabulary.size();
    pieces.push_back(text.Push({&token, 1}, last ? std::optional(finish) : std::nullopt));
  }
  return pieces;
}

TEST(ChoiceTextTest, HoldsBackOnlyWhatCouldBeginAStop) {
  EXPECT_THAT(Pieces({"xa", "a", "a", "c", "aa"}, "aab", {.reason = FinishReason::kLength}),
              ElementsAre("x", "", "a", "aac", "aa"));
}

TEST(ChoiceTextTest, CutsAtAStopThatSplitsCharactersOnBothSides) {
  const std::vector<std::string> tokens = {"x\xc3", "\xa9", "!y\xe2\x82"};
  const Finish finish{
      .reason = FinishReason::kStopString, .stop_string = "é!", .bytes_after_stop = 3};
  EXPECT_THAT(Pieces(tokens, "é!", finish), ElementsAre("x", "", ""));
  EXPECT_THAT(Pieces(tokens, "é!", finish, /*include_stop=*/true), ElementsAre("x", "", "é!"));
}

TEST(ChoiceTextTest, ReplacesACharacterThatAnAbortLeftUnfinished) {
  EXPECT_THAT(Pieces({"a", "\xe2\x82"}, "ab", {.reason = FinishReason::kAbort}),
              ElementsAre("", "a\ufffd"));
}

}  // namespace
}  // namespace waybill
