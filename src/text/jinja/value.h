#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/jinja/budget.h"
#include "text/jinja/numbers.h"

namespace waybill::jinja {

class Dict;
class Object;
class Value;
using Items = std::vector<Value, BudgetAllocator<Value>>;

// Python's types, as far as a template can tell them apart.
enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kDictKeys,
  kDictValues,
  kDictItems,
  kGenerator,  // What map, select and the like give: always true, and spent once iterated.
  kDict,
  kObject,
};

// Copies share their contents, which only generators and objects ever change. Constructors enforce
// limits.h, so any walk over a value may recurse. Accessors throw TemplateError on the wrong type.
class Value {
 public:
  Value();  // None.
  explicit Value(bool boolean);
  explicit Value(Int integer);
  template <std::integral T>
  explicit Value(T integer) : Value(Int{integer}) {}
  explicit Value(double number);
  explicit Value(std::string text);
  explicit Value(std::string_view text);
  explicit Value(const char* text);
  explicit Value(Items list, Type type = Type::kList);
  explicit Value(Dict entries);
  explicit Value(std::shared_ptr<Object> shared);
  // `reason` is the error that any use but a test, a loop or printing gives.
  static Value Undefined(std::string reason);
  // A string that is marked safe. Adding another to it escapes the other.
  static Value Markup(std::string text);

  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  Type type() const { return type_; }
  std::string_view type_name() const;
  int depth() const { return depth_; }

  bool is_undefined() const { return type_ == Type::kUndefined; }
  bool is_none() const { return type_ == Type::kNone; }
  bool is_integer() const { return type_ == Type::kBool || type_ == Type::kInt; }
  bool is_number() const { return is_integer() || type_ == Type::kFloat; }
  bool is_string() const { return type_ == Type::kString; }
  bool is_markup() const { return markup_; }
  bool is_indexable() const { return type_ >= Type::kList && type_ <= Type::kRange; }
  bool has_items() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  bool is_dict() const { return type_ == Type::kDict; }

  bool truth() const;
  Int integer() const;
  int64_t index() const;  // The integer, clamped far enough in that sums of a few cannot overflow.
  double number() const;
  const std::string& string() const;  // Spends the work of one pass over it.
  const Items& items() const;
  const Dict& dict() const;
  Object& object() const;

  // Removes up to `count` items from the front of a generator, and of its copies.
  Items Consume(size_t count) const;

  void RequireDefined() const;
  [[noreturn]] void FailExpecting(std::string_view what) const;

  // Python's ==.
  bool operator==(const Value& other) const;

 private:
  using Text = std::shared_ptr<const std::string>;

  std::variant<Int, double, Text, std::shared_ptr<Items>, std::shared_ptr<const Dict>,
               std::shared_ptr<Object>>
      data_;
  Type type_ = Type::kNone;
  bool markup_ = false;
  int depth_ = 0;
};

}  // namespace waybill::jinja
