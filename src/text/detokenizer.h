#pragma once

#include <string>

#include "base/ids.h"
#include "text/vocabulary.h"

namespace waybill {

struct DecodeOptions {
  bool skip_special_tokens = true;
  // The tokens follow other text, as a completion follows its prompt, so a first space is real.
  bool continues_text = false;
};

// Turns tokens into text as they arrive. Every piece is valid UTF-8, and the pieces join to what
// Hugging Face `tokenizers` decodes from all the tokens at once, each U+FFFD included.
class Detokenizer {
 public:
  // `vocabulary` must outlive this.
  explicit Detokenizer(const Vocabulary& vocabulary, DecodeOptions options = {});

  // The text that no later token can change. That leaves out an unfinished character, and a run of
  // <0xNN> tokens, since one bad byte turns its whole run into U+FFFD.
  std::string Push(TokenId token);

  // What is still held back. Call it once, after the last token.
  std::string Finish();

 private:
  std::string TakeFallbackRun();
  std::string WithoutPrefixSpaces(std::string text);

  const Vocabulary* vocabulary_;
  bool skip_special_tokens_;
  int spaces_to_drop_;
  std::string unfinished_;    // The first bytes of a character.
  std::string fallback_run_;  // The bytes of the latest consecutive <0xNN> tokens.
};

}  // namespace waybill
