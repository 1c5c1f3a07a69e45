#include "text/jinja/access.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "text/jinja/limits.h"
#include "text/jinja/methods.h"
#include "text/jinja/object.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace waybill::jinja {
namespace {

Value Missing(const Value& value, std::string_view key) {
  return Value::Undefined(std::string(value.type_name()).append(" has no '").append(key) + "'");
}

std::optional<Value> FindAttribute(const Value& value, std::string_view name) {
  value.RequireDefined();
  return value.type() == Type::kObject ? value.object().Attribute(name) : FindMethod(value, name);
}

std::string_view Substring(std::string_view text, size_t first, size_t count) {
  text.remove_prefix(Offset(text, first));
  return text.substr(0, Offset(text, count));
}

std::optional<Value> FindItem(const Value& value, const Value& key) {
  value.RequireDefined();
  if (value.is_dict()) {
    const Value* item = value.dict().Find(key);
    return item != nullptr ? std::optional(*item) : std::nullopt;
  }
  if (!key.is_integer() || !(value.is_string() || value.is_indexable())) return std::nullopt;
  const auto size = static_cast<int64_t>(Size(value));
  const int64_t index = key.index() < 0 ? key.index() + size : key.index();
  if (index < 0 || index >= size) return std::nullopt;
  return value.is_string() ? Value(Substring(value.string(), index, 1)) : value.items()[index];
}

// Where a slice starts or stops. Going backwards, -1 is the place before the first item.
int64_t SliceBound(const Value& bound, int64_t size, bool backwards, int64_t fallback) {
  if (bound.is_none()) return fallback;
  const int64_t index = bound.index() < 0 ? bound.index() + size : bound.index();
  return backwards ? std::clamp<int64_t>(index, -1, size - 1) : std::clamp<int64_t>(index, 0, size);
}

Value ListOf(const Value& value) {
  if (value.type() == Type::kGenerator) return Value(value.Consume(SIZE_MAX));
  if (value.has_items()) return value;
  Items items;
  if (value.is_string()) {
    CheckItems(Size(value));
    for (const char32_t character : Decode(value.string())) items.emplace_back(Encode(character));
  } else if (value.is_dict()) {
    for (const Dict::Entry& entry : value.dict()) items.push_back(entry.key);
  } else if (!value.is_undefined()) {
    value.FailExpecting("something to iterate over");
  }
  return Value(std::move(items));
}

}  // namespace

Value GetAttribute(const Value& value, std::string_view name) {
  if (std::optional<Value> attribute = FindAttribute(value, name)) return std::move(*attribute);
  const Value* item = value.is_dict() ? value.dict().Find(name) : nullptr;
  return item != nullptr ? *item : Missing(value, name);
}

Value GetItem(const Value& value, const Value& key) {
  if (std::optional<Value> item = FindItem(value, key)) return std::move(*item);
  if (key.is_string()) return GetAttribute(value, key.string());
  return Missing(value, key.is_number() ? Str(key) : key.type_name());
}

Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_string() && !value.is_indexable()) value.FailExpecting("a list or string to slice");
  const int64_t stride = step.is_none() ? 1 : step.index();
  if (stride == 0) Fail("a slice's step is zero");
  const auto size = static_cast<int64_t>(Size(value));
  const bool backwards = stride < 0;
  const int64_t first = SliceBound(start, size, backwards, backwards ? size - 1 : 0);
  const int64_t end = SliceBound(stop, size, backwards, backwards ? -1 : size);
  const auto inside = [&](int64_t i) { return backwards ? i > end : i < end; };
  if (!value.is_string()) {
    Items items;
    for (int64_t i = first; inside(i); i += stride) items.push_back(value.items()[i]);
    return Value(std::move(items), value.type());
  }
  if (stride == 1) return Value(Substring(value.string(), first, std::max(end, first) - first));
  const std::u32string characters = Decode(value.string());
  std::string text;
  for (int64_t i = first; inside(i); i += stride) text += Encode(characters[i]);
  return Value(std::move(text));
}

size_t Size(const Value& value) {
  if (value.is_undefined()) return 0;
  if (value.is_string()) return Length(value.string());
  if (value.is_dict()) return value.dict().size();
  if (!value.has_items() || value.type() == Type::kGenerator) {
    value.FailExpecting("something with a length");
  }
  return value.items().size();
}

Items Pairs(const Dict& dict) {
  Items pairs;
  for (const auto& [key, value] : dict) pairs.emplace_back(Items{key, value}, Type::kTuple);
  return pairs;
}

Elements::Elements(const Value& value) : list_(ListOf(value)) {}

}  // namespace waybill::jinja
