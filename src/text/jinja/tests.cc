#include "text/jinja/tests.h"

#include "text/jinja/error.h"
#include "text/jinja/filters.h"
#include "text/jinja/object.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

const Builtin* FindTest(std::string_view name);

template <Type Wanted>
bool Is(const Value& value) {
  return value.type() == Wanted;
}

bool IsDefined(const Value& value) { return !value.is_undefined(); }
bool IsNumber(const Value& value) { return value.is_number(); }
bool IsEscaped(const Value& value) { return value.is_markup(); }
bool IsTrue(const Value& value) { return Is<Type::kBool>(value) && value.truth(); }
bool IsFalse(const Value& value) { return Is<Type::kBool>(value) && !value.truth(); }
bool IsLower(const Value& value) { return IsLowerCase(Str(value)); }
bool IsUpper(const Value& value) { return IsUpperCase(Str(value)); }
bool IsDivisibleBy(const Value& value, const Value& by) { return Modulo(value, by) == Value(0); }
bool IsEven(const Value& value) { return IsDivisibleBy(value, Value(2)); }
bool IsOdd(const Value& value) { return Modulo(value, Value(2)) == Value(1); }
bool IsFilter(const Value& name) { return FindFilter(Str(name)) != nullptr; }
bool IsTest(const Value& name) { return FindTest(Str(name)) != nullptr; }

// Jinja asks these three of Python's protocols, all of which an undefined value has.
bool IsSequence(const Value& value) {
  return value.is_undefined() || value.is_string() || value.is_indexable() || value.is_dict();
}

bool IsIterable(const Value& value) { return IsSequence(value) || value.has_items(); }

bool IsCallable(const Value& value) {
  return value.is_undefined() || (Is<Type::kObject>(value) && value.object().callable());
}

bool IsSameAs(const Value& a, const Value& b) {
  if (a.type() != b.type() || a.is_undefined()) return false;
  if (a.has_items()) return &a.items() == &b.items();
  return a.is_dict() ? &a.dict() == &b.dict() : a == b;
}

constexpr Builtin kTests[] = {
    {"defined", Nullary<IsDefined>},
    {"undefined", Nullary<Is<Type::kUndefined>>},
    {"none", Nullary<Is<Type::kNone>>},
    {"boolean", Nullary<Is<Type::kBool>>},
    {"integer", Nullary<Is<Type::kInt>>},
    {"float", Nullary<Is<Type::kFloat>>},
    {"string", Nullary<Is<Type::kString>>},
    {"mapping", Nullary<Is<Type::kDict>>},
    {"number", Nullary<IsNumber>},
    {"sequence", Nullary<IsSequence>},
    {"iterable", Nullary<IsIterable>},
    {"callable", Nullary<IsCallable>},
    {"escaped", Nullary<IsEscaped>},
    {"true", Nullary<IsTrue>},
    {"false", Nullary<IsFalse>},
    {"lower", Nullary<IsLower>},
    {"upper", Nullary<IsUpper>},
    {"even", Nullary<IsEven>},
    {"odd", Nullary<IsOdd>},
    {"filter", Nullary<IsFilter>},
    {"test", Nullary<IsTest>},
    {"divisibleby", Unary<IsDivisibleBy>},
    {"sameas", Unary<IsSameAs>},
    {"in", Unary<In>},
    {"==", Unary<Equal>},
    {"eq", Unary<Equal>},
    {"equalto", Unary<Equal>},
    {"!=", Unary<Unequal>},
    {"ne", Unary<Unequal>},
    {"<", Unary<Less>},
    {"lt", Unary<Less>},
    {"lessthan", Unary<Less>},
    {"<=", Unary<AtMost>},
    {"le", Unary<AtMost>},
    {">", Unary<Greater>},
    {"gt", Unary<Greater>},
    {"greaterthan", Unary<Greater>},
    {">=", Unary<AtLeast>},
    {"ge", Unary<AtLeast>},
};

const Builtin* FindTest(std::string_view name) { return FindBuiltin(kTests, name); }

}  // namespace

bool ApplyTest(std::string_view name, const Value& value, const Arguments& arguments) {
  const Builtin* test = FindTest(name);
  if (test == nullptr) Fail("there is no test named '{}'", name);
  return test->apply(value, arguments).truth();
}

}  // namespace waybill::jinja
