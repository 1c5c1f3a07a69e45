#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "text/jinja/access.h"
#include "text/jinja/formatting.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

[[noreturn]] void FailOperands(std::string_view symbol, const Value& a, const Value& b) {
  a.RequireDefined();
  b.RequireDefined();
  Fail("cannot apply {} to {} and {}", symbol, a.type_name(), b.type_name());
}

// Requires two numbers, and tells whether both are integers.
bool AreIntegers(std::string_view symbol, const Value& a, const Value& b) {
  if (!a.is_number() || !b.is_number()) FailOperands(symbol, a, b);
  return a.is_integer() && b.is_integer();
}

bool IsListOrTuple(const Value& value) {
  return value.type() == Type::kList || value.type() == Type::kTuple;
}

void CheckOverflow(bool overflowed) {
  if (overflowed) Fail("an integer needs more than 128 bits");
}

void CheckDivisor(const Value& divisor) {
  if (!divisor.truth()) Fail("division by zero");
}

Value Repeated(const Value& sequence, int64_t count) {
  if (sequence.is_string()) return Value(Repeat(sequence.string(), count));
  const Items& once = sequence.items();
  const size_t size = CheckedProduct(once.size(), std::max<int64_t>(count, 0)).value_or(SIZE_MAX);
  CheckItems(size);
  Items items;
  while (items.size() < size) items.insert(items.end(), once.begin(), once.end());
  return Value(std::move(items), sequence.type());
}

// The quotient is rounded down, so the remainder has the divisor's sign.
std::pair<Value, Value> DivideWithRemainder(std::string_view symbol, const Value& a,
                                            const Value& b) {
  const bool integers = AreIntegers(symbol, a, b);
  CheckDivisor(b);
  if (integers) {
    const Int x = a.integer();
    const Int y = b.integer();
    if (y == -1) return {Negate(a), Value(0)};
    const bool down = x % y != 0 && (x < 0) != (y < 0);
    return {Value(x / y - (down ? 1 : 0)), Value(x % y + (down ? y : 0))};
  }
  const double y = b.number();
  double remainder = std::fmod(a.number(), y);
  if (remainder != 0 && (remainder < 0) != (y < 0)) remainder += y;
  return {Value(std::round((a.number() - remainder) / y)), Value(std::copysign(remainder, y))};
}

}  // namespace

Value Negate(const Value& a) { return a.is_integer() ? Subtract(Value(0), a) : Value(-a.number()); }

Value Affirm(const Value& a) { return a.is_integer() ? Value(a.integer()) : Value(a.number()); }

Value Add(const Value& a, const Value& b) {
  if (a.is_string() && b.is_string()) {
    if (!a.is_markup() && !b.is_markup()) return Value(a.string() + b.string());
    return Value::Markup(Escaped(a).string() + Escaped(b).string());
  }
  if (IsListOrTuple(a) && a.type() == b.type()) {
    Items items = a.items();
    items.insert(items.end(), b.items().begin(), b.items().end());
    return Value(std::move(items), a.type());
  }
  if (!AreIntegers("+", a, b)) return Value(a.number() + b.number());
  Int sum = 0;
  CheckOverflow(__builtin_add_overflow(a.integer(), b.integer(), &sum));
  return Value(sum);
}

Value Subtract(const Value& a, const Value& b) {
  if (!AreIntegers("-", a, b)) return Value(a.number() - b.number());
  Int difference = 0;
  CheckOverflow(__builtin_sub_overflow(a.integer(), b.integer(), &difference));
  return Value(difference);
}

Value Multiply(const Value& a, const Value& b) {
  if (b.is_integer() && (a.is_string() || IsListOrTuple(a))) return Repeated(a, b.index());
  if (a.is_integer() && (b.is_string() || IsListOrTuple(b))) return Repeated(b, a.index());
  if (!AreIntegers("*", a, b)) return Value(a.number() * b.number());
  Int product = 0;
  CheckOverflow(__builtin_mul_overflow(a.integer(), b.integer(), &product));
  return Value(product);
}

Value Divide(const Value& a, const Value& b) {
  if (!a.is_number() || !b.is_number()) FailOperands("/", a, b);
  CheckDivisor(b);
  return Value(a.number() / b.number());
}

Value FloorDivide(const Value& a, const Value& b) { return DivideWithRemainder("//", a, b).first; }

Value Modulo(const Value& a, const Value& b) {
  if (a.is_string()) return Value(FormatPercent(a.string(), b));
  return DivideWithRemainder("%", a, b).second;
}

Value Power(const Value& a, const Value& b) {
  if (!AreIntegers("**", a, b) || b.integer() < 0) {
    const double power = std::pow(a.number(), b.number());
    if (!std::isfinite(power)) Fail("{} ** {} is not a finite number", a.number(), b.number());
    return Value(power);
  }
  if (b.integer() == 0) return Value(1);
  const Value root = Power(a, Value(b.integer() / 2));
  const Value square = Multiply(root, root);
  return b.integer() % 2 == 0 ? square : Multiply(square, a);
}

Value Concatenate(const Value& a, const Value& b) { return Value(Str(a) + Str(b)); }

std::partial_ordering Order(const Value& a, const Value& b) {
  SpendOnItems(1);
  if (a.is_string() && b.is_string()) return a.string() <=> b.string();
  if (IsListOrTuple(a) && a.type() == b.type()) {
    const auto [left, right] = std::ranges::mismatch(a.items(), b.items());
    if (left != a.items().end() && right != b.items().end()) return Order(*left, *right);
    return a.items().size() <=> b.items().size();
  }
  if (AreIntegers("a comparison", a, b)) return a.integer() <=> b.integer();
  return a.number() <=> b.number();
}

Value Equal(const Value& a, const Value& b) { return Value(a == b); }
Value Unequal(const Value& a, const Value& b) { return Value(a != b); }
Value Less(const Value& a, const Value& b) { return Value(Order(a, b) < 0); }
Value AtMost(const Value& a, const Value& b) { return Value(Order(a, b) <= 0); }
Value Greater(const Value& a, const Value& b) { return Value(Order(a, b) > 0); }
Value AtLeast(const Value& a, const Value& b) { return Value(Order(a, b) >= 0); }

Value In(const Value& a, const Value& b) {
  if (b.is_string()) return Value(FindText(b.string(), a.string()) != std::string::npos);
  if (b.is_dict()) {
    RequireKey(a);
    return Value(b.dict().Find(a) != nullptr);
  }
  const Elements elements(b);
  return Value(std::ranges::find(elements, a) != elements.end());
}

Value NotIn(const Value& a, const Value& b) { return Value(!In(a, b).truth()); }

Value Escaped(const Value& value) {
  return value.is_markup() ? value : Value::Markup(EscapeHtml(Str(value)));
}

}  // namespace waybill::jinja
