#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <utility>

#include "text/jinja/operators.h"

namespace waybill::jinja {
namespace {

using Kind = Expression::Kind;

struct Infix {
  int level;  // A higher one binds tighter. All associate to the left, ** too.
  std::string_view word;
  BinaryOperator operation;
};

constexpr int kComparisonLevel = 0;
constexpr int kTightestLevel = 4;
constexpr Infix kInfixes[] = {
    {0, "==", Equal},       {0, "!=", Unequal},    {0, "<", Less},     {0, "<=", AtMost},
    {0, ">", Greater},      {0, ">=", AtLeast},    {0, "in", In},      {1, "+", Add},
    {1, "-", Subtract},     {2, "~", Concatenate}, {3, "*", Multiply}, {3, "/", Divide},
    {3, "//", FloorDivide}, {3, "%", Modulo},      {4, "**", Power},
};

// Null if no operator of this level is next.
BinaryOperator AcceptInfix(TokenStream& tokens, int level) {
  if (level == kComparisonLevel && tokens.At("in", 1) && tokens.Accept("not")) {
    tokens.Take();
    return NotIn;
  }
  for (const Infix& infix : kInfixes) {
    if (infix.level == level && tokens.Accept(infix.word)) return infix.operation;
  }
  return nullptr;
}

// A chain such as a + b + c grows a tree without nesting the parser, so height has its own check.
void AddOperand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxEvaluationDepth) {
    Fail("an expression is more than {} operators deep", kMaxEvaluationDepth);
  }
  parent.operands.push_back(std::move(operand));
}

void RequireTarget(const Expression& target) {
  if (target.kind == Kind::kVariable) return;
  if (target.kind == Kind::kAttribute && target.operands[0].kind == Kind::kVariable) return;
  if (target.kind != Kind::kTuple) Fail("only a name or a namespace's attribute can be assigned");
  for (const Expression& part : target.operands) RequireTarget(part);
}

// As in `x is divisibleby 3`.
bool AtBareTestArgument(const TokenStream& tokens) {
  if (tokens.At(Token::Kind::kName)) {
    return !tokens.At("else") && !tokens.At("or") && !tokens.At("and");
  }
  return tokens.At(Token::Kind::kString) || tokens.At(Token::Kind::kInteger) ||
         tokens.At(Token::Kind::kFloat) || tokens.At("[") || tokens.At("{");
}

}  // namespace

template <typename... Operands>
Expression ExpressionParser::Make(Kind kind, Operands... operands) const {
  Expression expression{.kind = kind, .line = tokens_.Peek().line};
  (AddOperand(expression, std::move(operands)), ...);
  if (!expression.operands.empty()) expression.line = expression.operands.back().line;
  return expression;
}

Expression ExpressionParser::Literal(Value value) const {
  Expression literal = Make(Kind::kLiteral);
  literal.literal = std::move(value);
  return literal;
}

Expression ExpressionParser::Variable(std::string name) const {
  Expression variable = Make(Kind::kVariable);
  variable.name = std::move(name);
  return variable;
}

Expression ExpressionParser::Parse() {
  return tokens_.Nested([this] {
    Expression value = ParseOr();
    while (tokens_.Accept("if")) {
      Expression condition = ParseOr();
      Expression otherwise =
          tokens_.Accept("else") ? Parse() : Literal(Value::Undefined("an inline if has no else"));
      value =
          Make(Kind::kConditional, std::move(value), std::move(condition), std::move(otherwise));
    }
    return value;
  });
}

Expression ExpressionParser::ParseBareTuple() { return ParseTupleOf(&ExpressionParser::Parse); }

Expression ExpressionParser::ParseBareTupleBeforeIf() {
  return ParseTupleOf(&ExpressionParser::ParseOr);
}

Expression ExpressionParser::ParseTarget() {
  Expression target = ParseTupleOf(&ExpressionParser::ParseSigned);
  RequireTarget(target);
  return target;
}

Expression ExpressionParser::ParseTupleOf(Rule item) {
  Expression first = (this->*item)();
  if (!tokens_.At(",")) return first;
  Expression tuple = Make(Kind::kTuple, std::move(first));
  while (tokens_.Accept(",") && !tokens_.At(")") && !tokens_.At("in") &&
         !tokens_.At(Token::Kind::kBlockEnd) && !tokens_.At(Token::Kind::kOutputEnd)) {
    AddOperand(tuple, (this->*item)());
  }
  return tuple;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  while (tokens_.Accept("or")) left = Make(Kind::kOr, std::move(left), ParseAnd());
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  while (tokens_.Accept("and")) left = Make(Kind::kAnd, std::move(left), ParseNot());
  return left;
}

Expression ExpressionParser::ParseNot() {
  if (!tokens_.Accept("not")) return ParseComparison();
  return Make(Kind::kNot, tokens_.Nested([this] { return ParseNot(); }));
}

Expression ExpressionParser::ParseComparison() {
  Expression chain = Make(Kind::kChain, ParseArithmetic(kComparisonLevel + 1));
  while (const BinaryOperator operation = AcceptInfix(tokens_, kComparisonLevel)) {
    Expression link = Make(Kind::kLink, ParseArithmetic(kComparisonLevel + 1));
    link.operation = operation;
    AddOperand(chain, std::move(link));
  }
  return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
}

Expression ExpressionParser::ParseArithmetic(int level) {
  if (level > kTightestLevel) return ParseFiltersAndTests(ParseSigned());
  Expression left = ParseArithmetic(level + 1);
  while (const BinaryOperator operation = AcceptInfix(tokens_, level)) {
    left = Make(Kind::kBinary, std::move(left), ParseArithmetic(level + 1));
    left.operation = operation;
  }
  return left;
}

Expression ExpressionParser::ParseSigned() {
  if (!tokens_.At("-") && !tokens_.At("+")) return ParsePostfix(ParsePrimary());
  const Kind kind = tokens_.Take() == "-" ? Kind::kNegate : Kind::kAffirm;
  return Make(kind, tokens_.Nested([this] { return ParseSigned(); }));
}

Expression ExpressionParser::ParseFiltersAndTests(Expression input) {
  for (;;) {
    if (tokens_.Accept("|")) {
      input = ParseFilter(std::move(input));
    } else if (tokens_.Accept("is")) {
      input = ParseTest(std::move(input));
    } else if (tokens_.At("(")) {
      input = ParseArguments(Make(Kind::kCall, std::move(input)));
    } else {
      return input;
    }
  }
}

Expression ExpressionParser::ParseFilter(Expression input) {
  Expression filter = Make(Kind::kFilter, std::move(input));
  filter.line = tokens_.Peek().line;
  filter.name = tokens_.ExpectName();
  return ParseArguments(std::move(filter));
}

Expression ExpressionParser::ParseTest(Expression input) {
  const bool negated = tokens_.Accept("not");
  Expression test = Make(Kind::kTest, std::move(input));
  test.name = tokens_.ExpectName();
  if (AtBareTestArgument(tokens_)) {
    AddOperand(test, ParsePostfix(ParsePrimary()));
  } else {
    test = ParseArguments(std::move(test));
  }
  return negated ? Make(Kind::kNot, std::move(test)) : std::move(test);
}

Expression ExpressionParser::ParsePostfix(Expression object) {
  for (;;) {
    if (tokens_.At("(")) {
      object = ParseArguments(Make(Kind::kCall, std::move(object)));
    } else if (tokens_.Accept("[")) {
      object = ParseSubscript(std::move(object));
      tokens_.Expect("]");
    } else if (!tokens_.Accept(".")) {
      return object;
    } else if (tokens_.At(Token::Kind::kInteger)) {
      object = Make(Kind::kItem, std::move(object), ParseNumber());
    } else {
      object = Make(Kind::kAttribute, std::move(object));
      object.name = tokens_.ExpectName();
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression object) {
  Expression start = tokens_.At(":") ? Literal({}) : ParseBareTuple();
  if (!tokens_.At(":")) return Make(Kind::kItem, std::move(object), std::move(start));
  Expression slice = Make(Kind::kSlice, std::move(object), std::move(start));
  while (slice.operands.size() < 4) {
    const bool given = tokens_.Accept(":") && !tokens_.At(":") && !tokens_.At("]");
    AddOperand(slice, given ? Parse() : Literal({}));
  }
  return slice;
}

// Adds those in parentheses, if any are next.
Expression ExpressionParser::ParseArguments(Expression call) {
  if (!tokens_.Accept("(")) return call;
  for (bool first = true; tokens_.AnotherItem(")", first); first = false) {
    AddOperand(call, ParseArgument());
  }
  return call;
}

Expression ExpressionParser::ParseArgument() {
  if (tokens_.Accept("*")) return Make(Kind::kSplat, Parse());
  if (tokens_.Accept("**")) return Make(Kind::kKeywordSplat, Parse());
  if (!tokens_.At("=", 1)) return Parse();
  const std::string& name = tokens_.ExpectName();
  tokens_.Take();
  Expression keyword = Make(Kind::kKeyword, Parse());
  keyword.name = name;
  return keyword;
}

Expression ExpressionParser::ParsePrimary() {
  if (tokens_.At(Token::Kind::kName)) return ParseName();
  if (tokens_.At(Token::Kind::kInteger) || tokens_.At(Token::Kind::kFloat)) return ParseNumber();
  if (tokens_.At("[") || tokens_.At("{")) return ParseListOrDict();
  if (tokens_.Accept("(")) {
    Expression inside = tokens_.At(")") ? Make(Kind::kTuple) : ParseBareTuple();
    tokens_.Expect(")");
    return inside;
  }
  std::string text = tokens_.Expect(Token::Kind::kString, "an expression");
  while (tokens_.At(Token::Kind::kString)) text += tokens_.Take();
  return Literal(Value(std::move(text)));
}

Expression ExpressionParser::ParseNumber() {
  if (tokens_.At(Token::Kind::kFloat)) return Literal(Value(*ParseFloat(tokens_.Take())));
  const std::string& digits = tokens_.Take();
  const std::optional<Int> integer = ParseInt(digits, 0);
  if (!integer) Fail("{} is not an integer of up to 128 bits", digits);
  return Literal(Value(*integer));
}

Expression ExpressionParser::ParseName() {
  if (tokens_.Accept("true") || tokens_.Accept("True")) return Literal(Value(true));
  if (tokens_.Accept("false") || tokens_.Accept("False")) return Literal(Value(false));
  if (tokens_.Accept("none") || tokens_.Accept("None")) return Literal({});
  Expression variable = Variable(tokens_.Peek().text);
  tokens_.Take();
  return variable;
}

Expression ExpressionParser::ParseListOrDict() {
  const bool is_dict = tokens_.Take() == "{";
  Expression container = Make(is_dict ? Kind::kDict : Kind::kList);
  while (tokens_.AnotherItem(is_dict ? "}" : "]", container.operands.empty())) {
    AddOperand(container, Parse());
    if (!is_dict) continue;
    tokens_.Expect(":");
    AddOperand(container, Parse());
  }
  return container;
}

}  // namespace waybill::jinja
