#pragma once

#include <cstddef>
#include <string>

#include "text/jinja/syntax.h"
#include "text/jinja/token_stream.h"

namespace waybill::jinja {

// Jinja's expression grammar, by recursive descent. Throws TemplateError.
class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression Parse();
  // One expression, or a tuple of several without parentheses.
  Expression ParseBareTuple();
  // The same, but an `if` that follows is left to the statement.
  Expression ParseBareTupleBeforeIf();
  // What can be assigned to.
  Expression ParseTarget();
  // name(arguments), applied to `input`.
  Expression ParseFilter(Expression input);

  Expression Literal(Value value) const;
  Expression Variable(std::string name) const;

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression ParseTupleOf(Rule item);
  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseArithmetic(int level);
  Expression ParseSigned();
  Expression ParseFiltersAndTests(Expression input);
  Expression ParseTest(Expression input);
  Expression ParsePostfix(Expression object);
  Expression ParseSubscript(Expression object);
  Expression ParseArguments(Expression call);
  Expression ParseArgument();
  Expression ParsePrimary();
  Expression ParseNumber();
  Expression ParseName();
  Expression ParseListOrDict();

  template <typename... Operands>
  Expression Make(Expression::Kind kind, Operands... operands) const;

  TokenStream& tokens_;
};

}  // namespace waybill::jinja
