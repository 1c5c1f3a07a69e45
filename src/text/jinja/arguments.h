#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "text/jinja/dict.h"
#include "text/jinja/value.h"

namespace waybill::jinja {

struct Parameter {
  std::string_view name;
  std::optional<Value> fallback;  // Empty if the argument is required.
};

struct Arguments {
  Items positional;
  Dict keywords;

  // One value for each parameter, matched as Python does. Throws TemplateError on a misfit.
  template <size_t N>
  std::array<Value, N> Bind(const Parameter (&parameters)[N]) const {
    std::array<Value, N> values;
    BindInto(parameters, values);
    return values;
  }

  void BindInto(std::span<const Parameter> parameters, std::span<Value> values) const;
  void RequireNone() const { BindInto({}, {}); }

  // All but the first `count` positional ones, which must be there.
  Arguments After(size_t count) const;
};

// A filter, a test or a method: what it does to `self`.
struct Builtin {
  std::string_view name;
  Value (*apply)(const Value& self, const Arguments& arguments);
};

// Null if there is none.
const Builtin* FindBuiltin(std::span<const Builtin> table, std::string_view name);

// Makes a Builtin's function of one that takes no arguments, or one.
template <auto Function>
Value Nullary(const Value& self, const Arguments& arguments) {
  arguments.RequireNone();
  return Value(Function(self));
}

template <auto Function>
Value Unary(const Value& self, const Arguments& arguments) {
  return Value(Function(self, arguments.Bind({{"value"}})[0]));
}

}  // namespace waybill::jinja
