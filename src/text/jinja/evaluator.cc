#include "text/jinja/evaluator.h"

#include <span>

#include "text/jinja/access.h"
#include "text/jinja/filters.h"
#include "text/jinja/operators.h"
#include "text/jinja/tests.h"

namespace waybill::jinja {
namespace {

using Kind = Expression::Kind;

Value DictOf(const Items& keys_and_values) {
  Dict dict;
  for (size_t i = 0; i < keys_and_values.size(); i += 2) {
    dict.Set(keys_and_values[i], keys_and_values[i + 1]);
  }
  return Value(std::move(dict));
}

}  // namespace

Value Evaluator::Evaluate(const Expression& expression, const Scope& scope) {
  return At(expression.line, [&] { return Dispatch(expression, scope); });
}

Value Evaluator::Dispatch(const Expression& expression, const Scope& scope) {
  const auto operand = [&](size_t i) { return Evaluate(expression.operands[i], scope); };
  switch (expression.kind) {
    case Kind::kLiteral:
      return expression.literal;
    case Kind::kVariable:
      return LookUp(expression.name, scope);
    case Kind::kList:
      return Value(EvaluateOperands(expression, scope));
    case Kind::kTuple:
      return Value(EvaluateOperands(expression, scope), Type::kTuple);
    case Kind::kDict:
      return DictOf(EvaluateOperands(expression, scope));
    case Kind::kAttribute:
      return GetAttribute(operand(0), expression.name);
    case Kind::kItem:
    case Kind::kBinary: {
      const Value left = operand(0);
      return (expression.kind == Kind::kItem ? GetItem : expression.operation)(left, operand(1));
    }
    case Kind::kSlice: {
      const Items parts = EvaluateOperands(expression, scope);
      return GetSlice(parts[0], parts[1], parts[2], parts[3]);
    }
    case Kind::kCall:
    case Kind::kFilter:
    case Kind::kTest:
      return EvaluateApplication(expression, scope);
    case Kind::kNot:
      return Value(!operand(0).truth());
    case Kind::kNegate:
      return Negate(operand(0));
    case Kind::kAffirm:
      return Affirm(operand(0));
    case Kind::kAnd:
    case Kind::kOr: {
      const Value left = operand(0);
      return left.truth() == (expression.kind == Kind::kOr) ? left : operand(1);
    }
    case Kind::kChain:
      return EvaluateChain(expression, scope);
    case Kind::kConditional:
      return operand(operand(1).truth() ? 0 : 2);
    case Kind::kKeyword:
    case Kind::kSplat:
    case Kind::kKeywordSplat:
    case Kind::kLink:
      break;
  }
  return operand(0);  // These only tell the call or chain above them what to do with it.
}

Value Evaluator::LookUp(const std::string& name, const Scope& scope) const {
  const Value* value = scope.Find(name);
  if (value == nullptr) value = variables_.Find(name);
  if (value == nullptr) value = globals_.functions().Find(name);
  return value != nullptr ? *value : Value::Undefined("'" + name + "' is undefined");
}

Value Evaluator::EvaluateChain(const Expression& chain, const Scope& scope) {
  Value left = Evaluate(chain.operands[0], scope);
  for (const Expression& link : std::span(chain.operands).subspan(1)) {
    Value right = Evaluate(link, scope);
    if (!link.operation(left, right).truth()) return Value(false);
    left = std::move(right);
  }
  return Value(true);
}

Value Evaluator::EvaluateApplication(const Expression& call, const Scope& scope) {
  const Value subject = Evaluate(call.operands[0], scope);
  const Arguments arguments = EvaluateArguments(call, scope);
  if (call.kind == Kind::kFilter) return ApplyFilter(call.name, subject, arguments);
  if (call.kind == Kind::kTest) return Value(ApplyTest(call.name, subject, arguments));
  return subject.object().Call(arguments);
}

Arguments Evaluator::EvaluateArguments(const Expression& call, const Scope& scope) {
  Arguments arguments;
  for (const Expression& argument : std::span(call.operands).subspan(1)) {
    Value value = Evaluate(argument, scope);
    if (argument.kind == Kind::kKeyword) {
      arguments.keywords.Set(argument.name, std::move(value));
    } else if (argument.kind == Kind::kKeywordSplat) {
      for (const auto& [key, item] : value.dict()) arguments.keywords.Set(key.string(), item);
    } else if (argument.kind == Kind::kSplat) {
      for (const Value& item : Elements(value)) arguments.positional.push_back(item);
    } else {
      arguments.positional.push_back(std::move(value));
    }
  }
  return arguments;
}

Items Evaluator::EvaluateOperands(const Expression& expression, const Scope& scope) {
  Items values;
  values.reserve(expression.operands.size());
  for (const Expression& operand : expression.operands) values.push_back(Evaluate(operand, scope));
  return values;
}

}  // namespace waybill::jinja
