#include "scheduler/stop_strings.h"

#include <algorithm>
#include <functional>

namespace waybill {

uint16_t StopStrings::Pattern::Next(uint16_t matched, char byte) const {
  if (matched == text.size()) matched = borders[matched - 1];
  while (matched > 0 && text[matched] != byte) matched = borders[matched - 1];
  return text[matched] == byte ? matched + 1 : 0;
}

StopStrings::StopStrings(const std::vector<std::string>& strings) {
  for (const std::string& text : strings) {
    Pattern& pattern = patterns_.emplace_back(Pattern{text, std::vector<uint16_t>(text.size())});
    for (size_t i = 1; i < text.size(); ++i) {
      pattern.borders[i] = pattern.Next(pattern.borders[i - 1], text[i]);
    }
  }
  std::ranges::sort(patterns_, std::greater(), [](const Pattern& p) { return p.text.size(); });
}

std::optional<StopStrings::Match> StopStrings::Advance(State& state, std::string_view piece) const {
  state.resize(patterns_.size());
  std::optional<Match> match;
  for (size_t at = 0; at < piece.size(); ++at) {
    for (size_t i = 0; i < patterns_.size(); ++i) {
      state[i] = patterns_[i].Next(state[i], piece[at]);
      if (!match && state[i] == patterns_[i].text.size()) {
        match = {patterns_[i].text, static_cast<int>(piece.size() - at - 1)};
      }
    }
  }
  return match;
}

}  // namespace waybill
