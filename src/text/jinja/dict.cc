#include "text/jinja/dict.h"

#include <algorithm>
#include <utility>

#include "text/jinja/error.h"

namespace waybill::jinja {

void Dict::Set(Value key, Value value) {
  RequireKey(key);
  if (const size_t place = Place(key); place < size()) {
    entries_[place].value = std::move(value);
    return;
  }
  if (key.is_string()) places_.emplace(key.string(), size());
  entries_.push_back({std::move(key), std::move(value)});
}

void Dict::Set(std::string_view key, Value value) { Set(Value(key), std::move(value)); }

const Value* Dict::Find(const Value& key) const {
  const size_t place = Place(key);
  return place < size() ? &entries_[place].value : nullptr;
}

const Value* Dict::Find(std::string_view key) const {
  const auto found = places_.find(key);
  return found == places_.end() ? nullptr : &entries_[found->second].value;
}

// size() if absent.
size_t Dict::Place(const Value& key) const {
  if (!key.is_string()) return std::ranges::find(entries_, key, &Entry::key) - begin();
  const auto found = places_.find(key.string());
  return found == places_.end() ? size() : found->second;
}

void RequireKey(const Value& key) {
  if (key.is_dict() || key.type() == Type::kList) Fail("a {} cannot be a key", key.type_name());
}

}  // namespace waybill::jinja
