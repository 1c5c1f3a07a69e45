#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "text/bpe/regex.h"

namespace waybill::bpe {

struct AddedToken {
  TokenId id = kNoToken;
  bool lstrip = false;       // Takes in the white space before it.
  bool rstrip = false;       // Takes in the white space after it.
  bool single_word = false;  // Does not match inside a word.
};

// Tokens that are cut out of a text whole, leftmost and longest, before any merging.
class AddedTokens {
 public:
  void Add(std::string_view content, AddedToken token);

  // Appends the tokens found in `text` to `ids`, and hands each stretch between them to
  // `encode_gap`, all in the text's order. No gap is empty.
  void Encode(std::string_view text, std::vector<TokenId>& ids,
              const std::function<void(std::string_view)>& encode_gap) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    AddedToken token;
  };
  struct Match {
    AddedToken token;
    size_t length = 0;  // 0: no match.
  };

  Match LongestAtStart(std::string_view text) const;
  bool TouchesWord(std::string_view before, std::string_view after) const;
  std::string_view TrimStart(std::string_view text) const;
  std::string_view TrimEnd(std::string_view text) const;

  std::vector<Node> trie_{1};
  Regex space_{R"(\s)"};
  Regex word_{R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])"};
};

}  // namespace waybill::bpe
