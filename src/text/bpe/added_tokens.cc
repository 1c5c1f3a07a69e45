#include "text/bpe/added_tokens.h"

#include <algorithm>

#include "text/utf8.h"

namespace waybill::bpe {

void AddedTokens::Add(std::string_view content, AddedToken token) {
  size_t node = 0;
  for (const char byte : content) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  trie_[node].token = token;
}

void AddedTokens::Encode(std::string_view text, std::vector<TokenId>& ids,
                         const std::function<void(std::string_view)>& encode_gap) const {
  size_t encoded = 0;  // Ahead of `next` after a token took in the white space that follows it.
  for (size_t next = 0; next < text.size();) {
    const size_t start = next;
    const auto [token, length] = LongestAtStart(text.substr(start));
    next += std::max<size_t>(length, 1);
    if (length == 0) continue;
    if (token.single_word && TouchesWord(text.substr(0, start), text.substr(next))) continue;

    std::string_view gap = text.substr(encoded, start - std::min(start, encoded));
    if (token.lstrip) gap = TrimEnd(gap);
    if (!gap.empty()) encode_gap(gap);
    ids.push_back(token.id);
    encoded =
        token.rstrip ? text.size() - TrimStart(text.substr(std::max(next, encoded))).size() : next;
  }
  if (encoded < text.size()) encode_gap(text.substr(encoded));
}

AddedTokens::Match AddedTokens::LongestAtStart(std::string_view text) const {
  Match longest;
  const Node* node = &trie_.front();
  for (size_t i = 0; i < text.size(); ++i) {
    const auto child = node->children.find(text[i]);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->token.id != kNoToken) longest = {.token = node->token, .length = i + 1};
  }
  return longest;
}

bool AddedTokens::TouchesWord(std::string_view before, std::string_view after) const {
  return (!before.empty() && word_.Finds(LastCharacter(before))) ||
         (!after.empty() && word_.Finds(FirstCharacter(after)));
}

std::string_view AddedTokens::TrimStart(std::string_view text) const {
  while (!text.empty() && space_.Finds(FirstCharacter(text))) {
    text.remove_prefix(FirstCharacter(text).size());
  }
  return text;
}

std::string_view AddedTokens::TrimEnd(std::string_view text) const {
  while (!text.empty() && space_.Finds(LastCharacter(text))) {
    text.remove_suffix(LastCharacter(text).size());
  }
  return text;
}

}  // namespace waybill::bpe
