#include "text/jinja/globals.h"

#include <utility>

#include "text/jinja/access.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"

namespace waybill::jinja {
namespace {

Value Range(const Arguments& arguments) {
  auto [start, stop, step] = arguments.Bind({{"start"}, {"stop", Value(0)}, {"step", Value(1)}});
  if (arguments.positional.size() == 1) std::swap(start, stop);
  const int64_t end = stop.index();
  const int64_t stride = step.index();
  if (stride == 0) Fail("a range's step is zero");
  Items numbers;
  for (int64_t i = start.index(); stride > 0 ? i < end : i > end; i += stride) {
    if (numbers.size() == kMaxRangeItems) Fail("a range has more than {} items", kMaxRangeItems);
    numbers.emplace_back(i);
  }
  return Value(std::move(numbers), Type::kRange);
}

// Python's dict(...).
Dict MakeDict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) Fail("expected one mapping, and then only names");
  Dict dict;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : Elements(source.is_dict() ? Value(Pairs(source.dict())) : source)) {
      if (pair.items().size() != 2) Fail("expected pairs of a key and a value");
      dict.Set(pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [key, value] : arguments.keywords) dict.Set(key, value);
  return dict;
}

// A function that gives nothing at first, and the separator ever after.
Value Joiner(const Arguments& arguments) {
  const Value separator(Str(arguments.Bind({{"sep", Value(", ")}})[0]));
  return MakeFunction([separator, next = Value("")](const Arguments& none) mutable {
    none.RequireNone();
    return std::exchange(next, separator);
  });
}

}  // namespace

Globals::Globals() {
  functions_.Set("range", MakeFunction(Range));
  functions_.Set("joiner", MakeFunction(Joiner));
  functions_.Set("dict",
                 MakeFunction([](const Arguments& given) { return Value(MakeDict(given)); }));
  functions_.Set("namespace", MakeFunction([this](const Arguments& given) {
                   CheckItems(namespaces_.size() + 1);
                   const auto made = namespaces_.emplace_back(MakeHeld<Namespace>());
                   made->attributes = MakeDict(given);
                   return Value(made);
                 }));
}

Globals::~Globals() {
  for (const std::shared_ptr<Namespace>& made : namespaces_) made->attributes = {};
}

}  // namespace waybill::jinja
