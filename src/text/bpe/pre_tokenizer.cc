#include "text/bpe/pre_tokenizer.h"

#include <utility>

namespace waybill::bpe {

PreTokenizer SplitOn(Regex pattern, Keep keep) {
  return [pattern = std::move(pattern), keep](Word word, const WordSink& sink) {
    pattern.Partition(word.text, [&](std::string_view part, bool is_match) {
      if (keep == (is_match ? Keep::kGaps : Keep::kMatches)) return;
      sink({part, word.starts_input && part.data() == word.text.data()});
    });
  };
}

PreTokenizer EnsurePrefix(std::string prefix, bool only_at_start) {
  return [prefix = std::move(prefix), only_at_start](Word word, const WordSink& sink) {
    if (word.text.starts_with(prefix) || (only_at_start && !word.starts_input)) {
      sink(word);
    } else {
      sink({prefix + std::string(word.text), word.starts_input});
    }
  };
}

PreTokenizer Respell(std::function<std::string(std::string_view)> spell) {
  return [spell = std::move(spell)](Word word, const WordSink& sink) {
    sink({spell(word.text), word.starts_input});
  };
}

void PreTokenize(std::span<const PreTokenizer> steps, Word text, const WordSink& sink) {
  if (steps.empty()) {
    sink(text);
    return;
  }
  const auto later_steps = [&](Word word) { PreTokenize(steps.subspan(1), word, sink); };
  steps.front()(text, std::cref(later_steps));  // A reference spares an allocation for each word.
}

}  // namespace waybill::bpe
