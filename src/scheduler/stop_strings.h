#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace waybill {

// Finds strings in a text that arrives in pieces, by Knuth, Morris and Pratt's method. The work for
// a byte does not grow with the strings' lengths or the text's.
class StopStrings {
 public:
  // For each string, how many of its first bytes the text ends with. Empty at the text's start.
  using State = std::vector<uint16_t>;

  struct Match {
    std::string_view string;
    int bytes_after = 0;  // Of the piece.
  };

  StopStrings() = default;
  // Requires strings of 1 to 65,535 bytes.
  explicit StopStrings(const std::vector<std::string>& strings);

  bool empty() const { return patterns_.empty(); }

  // Takes the whole piece. Of the strings that end in it, returns the first, then the longest.
  std::optional<Match> Advance(State& state, std::string_view piece) const;

 private:
  struct Pattern {
    std::string text;
    std::vector<uint16_t> borders;  // [i]: the longest proper prefix that ends text[0..i].

    uint16_t Next(uint16_t matched, char byte) const;
  };

  std::vector<Pattern> patterns_;  // Longest first.
};

}  // namespace waybill
