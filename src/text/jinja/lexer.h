#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace waybill::jinja {

struct Token {
  enum class Kind {
    kText,
    kOutputBegin,
    kOutputEnd,
    kBlockBegin,
    kBlockEnd,
    kName,
    kSymbol,
    kString,  // Its text is the value, with escapes resolved.
    kInteger,
    kFloat,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

// Applies white space control as transformers sets it: trim_blocks, lstrip_blocks, and one final
// newline dropped. The last token is kEnd. Throws TemplateError.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace waybill::jinja
