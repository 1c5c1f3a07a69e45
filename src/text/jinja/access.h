// Getting at the parts of a value, by Jinja's rules. What is absent comes back undefined.
#pragma once

#include <cstddef>
#include <string_view>

#include "text/jinja/value.h"

namespace waybill::jinja {

// value.name: a method or an attribute, else an item.
Value GetAttribute(const Value& value, std::string_view name);
// value[key]: an item, else a method or an attribute.
Value GetItem(const Value& value, const Value& key);
// value[start:stop:step], where each may be None.
Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step);

size_t Size(const Value& value);

// A dictionary's (key, value) tuples.
Items Pairs(const Dict& dict);

// What a loop over a value visits. A list is not copied; a generator is spent.
class Elements {
 public:
  explicit Elements(const Value& value);

  const Items& items() const { return list_.items(); }
  auto begin() const { return items().begin(); }
  auto end() const { return items().end(); }

 private:
  Value list_;
};

}  // namespace waybill::jinja
