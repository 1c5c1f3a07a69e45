#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/ids.h"

namespace waybill::bpe {

// A vocabulary as the file spells it, with its ranked merges.
class MergeTable {
 public:
  struct Merge {
    int32_t rank;  // The lowest goes first.
    TokenId result;
  };

  void AddToken(std::string spelling, TokenId id);
  // Ranks after those added before. Throws FileError unless both parts and their join are tokens.
  void AddMerge(std::string_view left, std::string_view right);

  // kNoToken or null if there is none.
  TokenId FindToken(std::string_view spelling) const;
  const Merge* FindMerge(TokenId left, TokenId right) const;

 private:
  struct HashText : std::hash<std::string_view> {
    using is_transparent = void;
  };

  boost::unordered_flat_map<std::string, TokenId, HashText, std::equal_to<>> tokens_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  int32_t next_rank_ = 0;
};

struct MergeOptions {
  bool ignore_merges = false;  // A word that is a token stays whole.
  // A character that is no token becomes <0xNN> tokens, else `unknown`, else nothing.
  bool byte_fallback = false;
  TokenId unknown = kNoToken;
  bool fuse_unknown = false;  // One `unknown` stands for a whole run.
};

// Turns words into tokens, in O(n log n). Keeps its memory from word to word, so it serves one
// thread.
class WordEncoder {
 public:
  // `table` must outlive this.
  WordEncoder(const MergeTable& table, MergeOptions options) : table_(table), options_(options) {}

  // Appends to `ids`. Requires valid UTF-8.
  void Encode(std::string_view word, std::vector<TokenId>& ids);

 private:
  // A doubly linked list. A symbol that was merged into its predecessor has kNoToken.
  struct Symbol {
    TokenId token;
    int32_t previous;
    int32_t next;
  };
  // A merge of the symbol at `position` with its successor, which other merges may have outdated.
  struct Candidate {
    int32_t rank;
    int32_t position;
    TokenId result;

    auto operator<=>(const Candidate&) const = default;
  };

  void SplitIntoSymbols(std::string_view word);
  bool AppendFallbackBytes(std::string_view character);
  void Append(TokenId token);
  const MergeTable::Merge* MergeAt(int32_t position) const;
  void Propose(int32_t position);
  void MergeSymbols();

  const MergeTable& table_;
  MergeOptions options_;
  std::vector<Symbol> symbols_;
  std::vector<Candidate> heap_;
};

}  // namespace waybill::bpe
