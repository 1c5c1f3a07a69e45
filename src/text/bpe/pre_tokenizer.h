// Pre-tokenizers cut a text into the words that merges stay within, and may respell them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "text/bpe/regex.h"

namespace waybill::bpe {

// Never empty, and valid only during the call that receives it.
struct Word {
  std::string_view text;
  bool starts_input = false;
};

using WordSink = std::function<void(Word)>;
using PreTokenizer = std::function<void(Word, const WordSink&)>;

// Which parts of a text a split keeps, each as a word of its own.
enum class Keep { kAll, kMatches, kGaps };
PreTokenizer SplitOn(Regex pattern, Keep keep = Keep::kAll);

// Puts `prefix` before each word, or only the input's first, unless it is there already.
PreTokenizer EnsurePrefix(std::string prefix, bool only_at_start = false);

PreTokenizer Respell(std::function<std::string(std::string_view)> spell);

// Each step works on the words of the one before.
void PreTokenize(std::span<const PreTokenizer> steps, Word text, const WordSink& sink);

}  // namespace waybill::bpe
