#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/limits.h"

namespace waybill::jinja {

// The parsers' place in the tokens. A `word` is a name or a symbol.
class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  bool At(Token::Kind kind) const { return Peek().kind == kind; }
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
           token.text == word;
  }

  const std::string& Take() {
    const Token& token = Peek();
    ++position_;
    return token.text;
  }
  bool Accept(std::string_view word) {
    if (!At(word)) return false;
    ++position_;
    return true;
  }
  void Expect(std::string_view word) {
    if (!Accept(word)) Fail("expected '{}', not '{}'", word, Found());
  }
  const std::string& Expect(Token::Kind kind, std::string_view what) {
    if (!At(kind)) Fail("expected {}, not '{}'", what, Found());
    return Take();
  }
  const std::string& ExpectName() { return Expect(Token::Kind::kName, "a name"); }
  std::string_view Found() const {
    return At(Token::Kind::kEnd) ? std::string_view("the end of the template") : Peek().text;
  }

  // Before each item of a list that `close` ends: takes the comma, or takes `close` and says no.
  bool AnotherItem(std::string_view close, bool first) {
    if (!first && !At(close)) Expect(",");
    return !Accept(close);
  }

  // Runs `parse` one level deeper. Every cycle of the grammar passes through here.
  auto Nested(const auto& parse) {
    if (++depth_ > kMaxSyntaxDepth) Fail("the template nests more than {} deep", kMaxSyntaxDepth);
    auto result = parse();
    --depth_;
    return result;
  }

  size_t position() const { return position_; }
  std::span<const Token> Since(size_t start) const {
    return std::span(tokens_).subspan(start, position_ - start);
  }

 private:
  const std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace waybill::jinja
