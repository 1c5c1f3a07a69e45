#include "text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "text/jinja/expression_parser.h"
#include "text/jinja/token_stream.h"

namespace waybill::jinja {
namespace {

using Action = decltype(Statement::action);

class Parser {
 public:
  explicit Parser(TokenStream& tokens) : tokens_(tokens), expressions_(tokens) {}

  // Stops at the template's end, or at the name of a block that is one of `ends`.
  Body ParseStatements(std::initializer_list<std::string_view> ends) {
    Body body;
    while (!tokens_.At(Token::Kind::kEnd)) {
      const int line = tokens_.Peek().line;
      if (tokens_.At(Token::Kind::kText)) {
        body.push_back({line, Print{expressions_.Literal(Value(tokens_.Take()))}});
      } else if (tokens_.Take().starts_with("{{")) {
        body.push_back({line, Print{expressions_.ParseBareTuple()}});
        tokens_.Expect(Token::Kind::kOutputEnd, "'}}'");
      } else if (std::ranges::any_of(ends, [this](auto end) { return tokens_.At(end); })) {
        break;
      } else {
        body.push_back({line, ParseBlock()});
        tokens_.Expect(Token::Kind::kBlockEnd, "'%}'");
      }
    }
    return body;
  }

 private:
  // From the end of the opening tag up to one of `ends`, the last of which closes the block.
  Body ParseBodyUpTo(std::initializer_list<std::string_view> ends) {
    const int line = tokens_.Peek().line;
    tokens_.Accept(":");
    tokens_.Expect(Token::Kind::kBlockEnd, "'%}'");
    Body body = tokens_.Nested([&] { return ParseStatements(ends); });
    if (tokens_.At(Token::Kind::kEnd)) {
      Fail("the block that starts on line {} has no '{}'", line, *std::rbegin(ends));
    }
    return body;
  }

  Body ParseBody(std::string_view end) {
    Body body = ParseBodyUpTo({end});
    tokens_.Take();
    return body;
  }

  Action ParseBlock() {
    const std::string& tag = tokens_.ExpectName();
    if (tag == "if") return ParseIf();
    if (tag == "for") return ParseFor();
    if (tag == "set") return ParseSet();
    if (tag == "filter") return ParseFilterBlock();
    if (tag == "with") return ParseWith();
    if (tag == "generation") return With{.body = ParseBody("endgeneration")};
    if (tag == "macro") return ParseMacro();
    if (tag == "call") return ParseCallBlock();
    if (tag != "break" && tag != "continue") Fail("unknown or misplaced tag '{}'", tag);
    if (!in_loop_) Fail("'{}' is outside a loop", tag);
    return tag == "break" ? Flow::kBreak : Flow::kContinue;
  }

  If ParseIf() {
    If node;
    do {
      node.branches.push_back(
          {expressions_.ParseBareTupleBeforeIf(), ParseBodyUpTo({"elif", "else", "endif"})});
    } while (tokens_.Accept("elif"));
    if (tokens_.Take() == "else") node.otherwise = ParseBody("endif");
    return node;
  }

  For ParseFor() {
    For node{.target = expressions_.ParseTarget()};
    tokens_.Expect("in");
    node.iterable = expressions_.ParseBareTupleBeforeIf();
    if (tokens_.Accept("if")) node.condition = expressions_.Parse();
    node.recursive = tokens_.Accept("recursive");
    const bool was_in_loop = std::exchange(in_loop_, true);
    node.body = ParseBodyUpTo({"else", "endfor"});
    in_loop_ = was_in_loop;
    if (tokens_.Take() == "else") node.otherwise = ParseBody("endfor");
    return node;
  }

  Action ParseSet() {
    Expression target = expressions_.ParseTarget();
    if (tokens_.Accept("=")) return Set{std::move(target), expressions_.ParseBareTuple()};
    return Capture{std::move(target), ParseMoreFilters(BlockText()), ParseBody("endset")};
  }

  Capture ParseFilterBlock() {
    return {.filters = ParseMoreFilters(expressions_.ParseFilter(BlockText())),
            .body = ParseBody("endfilter")};
  }

  Expression BlockText() const { return expressions_.Variable(std::string(kBlockText)); }

  Expression ParseMoreFilters(Expression input) {
    while (tokens_.Accept("|")) input = expressions_.ParseFilter(std::move(input));
    return input;
  }

  With ParseWith() {
    With node;
    while (!tokens_.At(Token::Kind::kBlockEnd)) {
      if (!node.assignments.empty()) tokens_.Expect(",");
      Expression target = expressions_.ParseTarget();
      tokens_.Expect("=");
      node.assignments.push_back({std::move(target), expressions_.Parse()});
    }
    node.body = ParseBody("endwith");
    return node;
  }

  Macro ParseMacro() {
    Macro macro{.name = tokens_.ExpectName()};
    ParseParameters(macro);
    ParseMacroBody(macro, "endmacro");
    return macro;
  }

  CallBlock ParseCallBlock() {
    CallBlock node{.caller = {.name = "caller"}};
    if (tokens_.At("(")) ParseParameters(node.caller);
    node.call = expressions_.Parse();
    if (node.call.kind != Expression::Kind::kCall) Fail("'call' needs a macro's call");
    ParseMacroBody(node.caller, "endcall");
    return node;
  }

  void ParseParameters(Macro& macro) {
    tokens_.Expect("(");
    while (tokens_.AnotherItem(")", macro.parameters.empty())) {
      macro.parameters.push_back({.name = tokens_.ExpectName()});
      if (tokens_.Accept("=")) macro.parameters.back().fallback = expressions_.Parse();
    }
  }

  void ParseMacroBody(Macro& macro, std::string_view end) {
    const size_t start = tokens_.position();
    const bool was_in_loop = std::exchange(in_loop_, false);
    macro.body = ParseBody(end);
    in_loop_ = was_in_loop;
    const auto takes = [&](std::string_view name) {
      const auto is_parameter = [&](const Macro::Parameter& p) { return p.name == name; };
      return std::ranges::none_of(macro.parameters, is_parameter) &&
             std::ranges::any_of(tokens_.Since(start), [&](const Token& token) {
               return token.kind == Token::Kind::kName && token.text == name;
             });
    };
    macro.takes_varargs = takes("varargs");
    macro.takes_kwargs = takes("kwargs");
    macro.takes_caller = takes("caller");
  }

  TokenStream& tokens_;
  ExpressionParser expressions_;
  bool in_loop_ = false;
};

}  // namespace

Body Parse(std::string_view source) {
  TokenStream tokens(Tokenize(source));
  try {
    return Parser(tokens).ParseStatements({});
  } catch (const TemplateError& error) {
    Fail("line {}: {}", tokens.Peek().line, error.what());
  }
}

}  // namespace waybill::jinja
