#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/ids.h"

namespace waybill {

// What each token adds to a text. A model's head is often wider than its tokenizer, so any id may
// be asked for: one that the tokenizer lacks has no bytes and is not special.
class Vocabulary {
 public:
  struct Token {
    std::string bytes;  // May begin or end inside a character.
    bool special = false;
    bool fallback_byte = false;  // Spelled <0xNN> in the tokenizer.
  };

  Vocabulary() = default;
  // `tokens` is indexed by id.
  explicit Vocabulary(std::vector<Token> tokens, int prefix_spaces = 0)
      : tokens_(std::move(tokens)), prefix_spaces_(prefix_spaces) {}

  // One more than the highest id.
  int size() const { return static_cast<int>(tokens_.size()); }

  std::string_view Bytes(TokenId id) const {
    return Has(id) ? std::string_view(tokens_[id].bytes) : std::string_view();
  }
  bool IsSpecial(TokenId id) const { return Has(id) && tokens_[id].special; }
  bool IsFallbackByte(TokenId id) const { return Has(id) && tokens_[id].fallback_byte; }

  // How many spaces encoding puts before a text, and decoding therefore drops.
  int prefix_spaces() const { return prefix_spaces_; }

 private:
  bool Has(TokenId id) const { return id >= 0 && id < size(); }

  std::vector<Token> tokens_;
  int prefix_spaces_ = 0;
};

}  // namespace waybill
