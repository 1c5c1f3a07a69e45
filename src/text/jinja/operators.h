// Python's operators. Each throws TemplateError where Python raises.
#pragma once

#include <compare>

#include "text/jinja/value.h"

namespace waybill::jinja {

Value Negate(const Value& a);
Value Affirm(const Value& a);  // +a

Value Add(const Value& a, const Value& b);
Value Subtract(const Value& a, const Value& b);
Value Multiply(const Value& a, const Value& b);
Value Divide(const Value& a, const Value& b);
Value FloorDivide(const Value& a, const Value& b);
Value Modulo(const Value& a, const Value& b);
Value Power(const Value& a, const Value& b);
Value Concatenate(const Value& a, const Value& b);  // Jinja's ~

std::partial_ordering Order(const Value& a, const Value& b);

Value Equal(const Value& a, const Value& b);
Value Unequal(const Value& a, const Value& b);
Value Less(const Value& a, const Value& b);
Value AtMost(const Value& a, const Value& b);
Value Greater(const Value& a, const Value& b);
Value AtLeast(const Value& a, const Value& b);
Value In(const Value& a, const Value& b);
Value NotIn(const Value& a, const Value& b);

// The value as a string that is marked safe, escaped unless it is marked already.
Value Escaped(const Value& value);

}  // namespace waybill::jinja
