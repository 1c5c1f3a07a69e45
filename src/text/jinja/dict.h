#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace waybill::jinja {

// A mapping in the order of insertion. String keys, the only ones that JSON has, are hashed.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  // A key that is present keeps its place.
  void Set(Value key, Value value);
  void Set(std::string_view key, Value value);

  // Null if absent.
  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;

  size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  size_t Place(const Value& key) const;

  std::vector<Entry, BudgetAllocator<Entry>> entries_;
  // Views of the keys' own strings, which every copy of a key shares.
  std::unordered_map<std::string_view, size_t, std::hash<std::string_view>, std::equal_to<>,
                     BudgetAllocator<std::pair<const std::string_view, size_t>>>
      places_;
};

// Throws TemplateError for what Python cannot hash.
void RequireKey(const Value& key);

}  // namespace waybill::jinja
