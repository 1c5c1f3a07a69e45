#include "text/bpe/merges.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "text/bpe/byte_spelling.h"
#include "text/utf8.h"

namespace waybill::bpe {
namespace {

uint64_t PairKey(TokenId left, TokenId right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

}  // namespace

void MergeTable::AddToken(std::string spelling, TokenId id) { tokens_[std::move(spelling)] = id; }

void MergeTable::AddMerge(std::string_view left, std::string_view right) {
  const auto require = [&](std::string_view spelling) {
    const TokenId id = FindToken(spelling);
    if (id != kNoToken) return id;
    throw FileError(fmt::format("the merge of {:?} and {:?} needs {:?}, which the vocabulary lacks",
                                left, right, spelling));
  };
  merges_[PairKey(require(left), require(right))] = {
      .rank = next_rank_++, .result = require(std::string(left).append(right))};
}

TokenId MergeTable::FindToken(std::string_view spelling) const {
  const auto found = tokens_.find(spelling);
  return found == tokens_.end() ? kNoToken : found->second;
}

const MergeTable::Merge* MergeTable::FindMerge(TokenId left, TokenId right) const {
  const auto found = merges_.find(PairKey(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void WordEncoder::Encode(std::string_view word, std::vector<TokenId>& ids) {
  if (const TokenId whole = options_.ignore_merges ? table_.FindToken(word) : kNoToken;
      whole != kNoToken) {
    ids.push_back(whole);
    return;
  }
  SplitIntoSymbols(word);
  MergeSymbols();
  for (const Symbol& symbol : symbols_) {
    if (symbol.token != kNoToken) ids.push_back(symbol.token);
  }
}

void WordEncoder::SplitIntoSymbols(std::string_view word) {
  symbols_.clear();
  bool unknown_pending = false;
  while (!word.empty()) {
    const std::string_view character = FirstCharacter(word);
    word.remove_prefix(character.size());
    if (const TokenId token = table_.FindToken(character); token != kNoToken) {
      if (std::exchange(unknown_pending, false)) Append(options_.unknown);
      Append(token);
    } else if (!AppendFallbackBytes(character) && options_.unknown != kNoToken) {
      if (unknown_pending && !options_.fuse_unknown) Append(options_.unknown);
      unknown_pending = true;
    }
  }
  if (unknown_pending) Append(options_.unknown);
}

bool WordEncoder::AppendFallbackBytes(std::string_view character) {
  if (!options_.byte_fallback) return false;
  std::array<TokenId, 4> tokens{};
  for (size_t i = 0; i < character.size(); ++i) {
    tokens[i] = table_.FindToken(SpellFallbackByte(character[i]));
    if (tokens[i] == kNoToken) return false;
  }
  for (size_t i = 0; i < character.size(); ++i) Append(tokens[i]);
  return true;
}

void WordEncoder::Append(TokenId token) {
  const auto position = static_cast<int32_t>(symbols_.size());
  symbols_.push_back({.token = token, .previous = position - 1, .next = position + 1});
}

const MergeTable::Merge* WordEncoder::MergeAt(int32_t position) const {
  if (position < 0) return nullptr;
  const Symbol& left = symbols_[position];
  if (left.token == kNoToken || left.next == std::ssize(symbols_)) return nullptr;
  return table_.FindMerge(left.token, symbols_[left.next].token);
}

void WordEncoder::Propose(int32_t position) {
  const MergeTable::Merge* merge = MergeAt(position);
  if (merge == nullptr) return;
  heap_.push_back({.rank = merge->rank, .position = position, .result = merge->result});
  std::push_heap(heap_.begin(), heap_.end(), std::greater());
}

void WordEncoder::MergeSymbols() {
  for (int32_t position = 0; position < std::ssize(symbols_); ++position) Propose(position);
  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    const Candidate best = heap_.back();
    heap_.pop_back();
    const MergeTable::Merge* merge = MergeAt(best.position);
    if (merge == nullptr || merge->result != best.result) continue;

    Symbol& left = symbols_[best.position];
    Symbol& right = symbols_[left.next];
    left.token = best.result;
    left.next = right.next;
    right.token = kNoToken;
    if (left.next < std::ssize(symbols_)) symbols_[left.next].previous = best.position;
    Propose(left.previous);
    Propose(best.position);
  }
}

}  // namespace waybill::bpe
