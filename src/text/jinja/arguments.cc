#include "text/jinja/arguments.h"

#include <algorithm>

#include "text/jinja/error.h"

namespace waybill::jinja {

void Arguments::BindInto(std::span<const Parameter> parameters, std::span<Value> values) const {
  if (positional.size() > parameters.size()) {
    Fail("expected at most {} arguments, not {}", parameters.size(), positional.size());
  }
  const auto open = parameters.subspan(positional.size());
  for (const auto& [key, value] : keywords) {
    if (std::ranges::find(open, key.string(), &Parameter::name) == open.end()) {
      Fail("unexpected argument '{}'", key.string());
    }
  }
  std::ranges::copy(positional, values.begin());
  for (size_t i = positional.size(); i < parameters.size(); ++i) {
    const Value* given = keywords.Find(parameters[i].name);
    if (given == nullptr && !parameters[i].fallback) {
      Fail("the argument '{}' is missing", parameters[i].name);
    }
    values[i] = given != nullptr ? *given : *parameters[i].fallback;
  }
}

Arguments Arguments::After(size_t count) const {
  if (positional.size() < count) Fail("expected at least {} arguments", count);
  return {Items(positional.begin() + count, positional.end()), keywords};
}

const Builtin* FindBuiltin(std::span<const Builtin> table, std::string_view name) {
  SpendOnItems(2);
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace waybill::jinja
