#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/jinja/dict.h"
#include "text/jinja/limits.h"
#include "text/jinja/object.h"

namespace waybill::jinja {
namespace {

bool EqualDicts(const Dict& a, const Dict& b) {
  return a.size() == b.size() && std::ranges::all_of(a, [&](const Dict::Entry& entry) {
           const Value* other = b.Find(entry.key);
           return other != nullptr && *other == entry.value;
         });
}

}  // namespace

Value::Value() = default;
Value::Value(bool boolean) : data_(Int{boolean}), type_(Type::kBool) {}
Value::Value(Int integer) : data_(integer), type_(Type::kInt) {}
Value::Value(double number) : data_(number), type_(Type::kFloat) {}
Value::Value(std::string_view text) : Value(std::string(text)) {}
Value::Value(const char* text) : Value(std::string(text)) {}

Value::Value(std::string text) : data_(MakeHeldText(std::move(text))), type_(Type::kString) {
  CheckStringBytes(std::get<Text>(data_)->size());
}

Value::Value(Items list, Type type) : data_(MakeHeld<Items>(std::move(list))), type_(type) {
  CheckItems(items().size());
  for (const Value& item : items()) depth_ = std::max(depth_, item.depth_);
  CheckValueDepth(++depth_);
}

Value::Value(Dict entries) : data_(MakeHeld<Dict>(std::move(entries))), type_(Type::kDict) {
  for (const auto& [key, value] : dict()) depth_ = std::max({depth_, key.depth_, value.depth_});
  CheckValueDepth(++depth_);
}

Value::Value(std::shared_ptr<Object> shared)
    : data_(std::move(shared)), type_(Type::kObject), depth_(object().depth() + 1) {
  CheckValueDepth(depth_);
}

Value Value::Undefined(std::string reason) {
  Value value(std::move(reason));
  value.type_ = Type::kUndefined;
  return value;
}

Value Value::Markup(std::string text) {
  Value value(std::move(text));
  value.markup_ = true;
  return value;
}

Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

std::string_view Value::type_name() const {
  constexpr std::array kNames = {"Undefined",   "None",       "bool",      "int",   "float",
                                 "str",         "list",       "tuple",     "range", "dict_keys",
                                 "dict_values", "dict_items", "generator", "dict"};
  return type_ == Type::kObject ? object().type_name() : kNames[static_cast<size_t>(type_)];
}

bool Value::truth() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !std::get<Text>(data_)->empty();
  if (is_dict()) return dict().size() > 0;
  if (has_items()) return type_ == Type::kGenerator || !items().empty();
  return type_ == Type::kObject;
}

Int Value::integer() const {
  if (!is_integer()) FailExpecting("an integer");
  return std::get<Int>(data_);
}

int64_t Value::index() const { return std::clamp<Int>(integer(), INT64_MIN / 4, INT64_MAX / 4); }

double Value::number() const {
  if (!is_number()) FailExpecting("a number");
  return is_integer() ? static_cast<double>(integer()) : std::get<double>(data_);
}

const std::string& Value::string() const {
  if (!is_string()) FailExpecting("a string");
  const std::string& text = *std::get<Text>(data_);
  SpendOnBytes(text.size());
  return text;
}

const Items& Value::items() const {
  if (!has_items()) FailExpecting("a list");
  return *std::get<std::shared_ptr<Items>>(data_);
}

const Dict& Value::dict() const {
  if (!is_dict()) FailExpecting("a mapping");
  return *std::get<std::shared_ptr<const Dict>>(data_);
}

Object& Value::object() const {
  if (type_ != Type::kObject) FailExpecting("a function");
  return *std::get<std::shared_ptr<Object>>(data_);
}

Items Value::Consume(size_t count) const {
  Items& rest = *std::get<std::shared_ptr<Items>>(data_);
  if (count >= rest.size()) return std::exchange(rest, {});
  SpendOnItems(rest.size());
  Items taken(rest.begin(), rest.begin() + count);
  rest.erase(rest.begin(), rest.begin() + count);
  return taken;
}

void Value::RequireDefined() const {
  if (is_undefined()) Fail("{}", *std::get<Text>(data_));
}

void Value::FailExpecting(std::string_view what) const {
  RequireDefined();
  Fail("expected {}, not {}", what, type_name());
}

bool Value::operator==(const Value& other) const {
  SpendOnItems(1);
  if (is_integer() && other.is_integer()) return integer() == other.integer();
  if (is_number() && other.is_number()) return number() == other.number();
  if (type_ != other.type_) return false;
  if (is_undefined() || is_none() || data_ == other.data_) return true;
  if (is_string()) return string() == other.string();
  if (is_dict()) return EqualDicts(dict(), other.dict());
  return has_items() && type_ != Type::kGenerator && items() == other.items();
}

}  // namespace waybill::jinja
